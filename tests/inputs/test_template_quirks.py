"""Conversations that our API allows, with templates that take less."""

import pytest

from tests.checkpoints import HI
from tests.inputs.templates import (
    HARMONY,
    TOOLS,
)
from tests.parsing.scripted import (
    calling,
    model_of,
    model_with,
    prompt_of,
    turn,
)

TURN = "[{{ m.role }}]{{ m.content }}"
REFUSE = "raise_exception('No') if"
SYSTEM_ONLY_FIRST = (
    f"{{% for m in messages %}}{{{{ {REFUSE} m.role == 'developer'"
    f" or m.role == 'system' and not loop.first }}}}{TURN}{{% endfor %}}"
)
SKIPS_INSTRUCTIONS = f"{{% for m in messages if m.role in 'user assistant' %}}{TURN}{{% endfor %}}"
ALTERNATES = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    f"{{{{ {REFUSE} m.role != loop.cycle('user', 'assistant') or not m.content }}}}{{% endfor %}}"
    f"{{% for m in messages %}}{TURN}{{% endfor %}}"
)
ANY_ROLE = f"{{% for m in messages %}}{TURN}{{% endfor %}}"
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}


def conversation(letters):
    return [{"role": ROLES[letter], "content": str(n)} for n, letter in enumerate(letters)]


@pytest.mark.parametrize(
    ("template", "letters", "expected"),
    [
        (SYSTEM_ONLY_FIRST, "udu", "[user]0[user]1[user]2"),
        (SYSTEM_ONLY_FIRST, "sus", "[system]0[user]1[user]2"),
        (SYSTEM_ONLY_FIRST, "dduu", "[system]0\n\n1[user]2[user]3"),
        (SKIPS_INSTRUCTIONS, "suadu", "[user]0[user]1[assistant]2[user]3[user]4"),
        (ALTERNATES, "suadu", "[user]0\n\n1[assistant]2[user]3\n\n4"),
        (ALTERNATES, "au", "[user] [assistant]0[user]1"),
        (ANY_ROLE, "dusu", "[system]0[user]1[system]2[user]3"),
        ("{# developer #}" + ANY_ROLE, "dudu", "[developer]0[user]1[developer]2[user]3"),
    ],
    ids=range(8),
)
def test_instructions_work_anywhere(template, letters, expected):
    assert prompt_of(model_with(template), conversation(letters)) == expected


def test_an_instruction_does_not_part_a_call_from_its_result():
    result = {"role": "tool", "content": "Done"}
    messages = [*HI, *calling("{}"), {"role": "system", "content": "Note"}, result]
    expected = "[user]Hi[assistant][tool]Done[assistant] [user]Note"
    assert prompt_of(model_with(ALTERNATES), messages) == expected


def test_a_later_instruction_leaves_the_earlier_prompt_as_it_was():
    model = model_with(SYSTEM_ONLY_FIRST)
    assert prompt_of(model, conversation("suadu")).startswith(prompt_of(model, conversation("sua")))


@pytest.mark.parametrize("form", ["Hermes", "Qwen XML", "Gemma 4"])
def test_a_call_that_was_cut_off_anywhere_is_valid_history(form):
    model = model_of(form)
    arguments = '{"text": "A long, \\u00e9\\n", "n": [-1.5e3, true, {"a": null}]}'
    for length in range(len(arguments)):
        assert model.input([*HI, *calling(arguments[:length]), *HI], tools=TOOLS).prompt
    assert "A long," in prompt_of(model, [*HI, *calling('{"text": "A long,'), *HI], tools=TOOLS)


def test_an_answer_without_text_is_valid_history():
    cut_off = {"role": "assistant", "content": None, "reasoning_content": "Hm"}
    assert prompt_of(model_with(ALTERNATES), [*HI, cut_off, *HI]) == "[user]Hi[assistant] [user]Hi"


def test_an_answer_that_spells_a_marker_is_valid_history():
    model = model_with(f"{{{{ {REFUSE} '<|channel|>' in messages[-1].content }}}}{HARMONY}")
    text = "<|channel|>final<|message|>a"
    prompt = model.input([*HI, {"role": "assistant", "content": text}]).prompt
    assert f"<|message|>{text}<|end|>" in model.tokenizer.decode(prompt)
    assert prompt.count(model.tokenizer.convert_tokens_to_ids("<|channel|>")) == 1


def test_llama_3_gets_one_call_in_a_message():
    template = model_of("Llama 3").tokenizer.chat_template
    guard = f"{{% for m in messages %}}{{{{ {REFUSE} m.tool_calls | length > 1 }}}}{{% endfor %}}"
    prompt = prompt_of(model_with(guard + template), turn("b"))
    assert prompt.index('"f"') < prompt.index("Donef") < prompt.index('"g"') < prompt.index("Doneg")


@pytest.mark.parametrize(
    ("effort", "expected"), [("none", "none"), ("minimal", "high"), ("max", "high")]
)
def test_a_template_gets_the_nearest_effort_that_it_knows(effort, expected):
    guard = f"{{{{ {REFUSE} reasoning_effort | default('none') not in ['none', 'high'] }}}}"
    model = model_with(guard + "{{ reasoning_effort }}")
    assert prompt_of(model, reasoning_effort=effort) == expected


def each_parameter(expression):
    parameters = "t.function.parameters.properties.values()"
    return f"{{% for t in tools or [] %}}{{% for p in {parameters} %}}{expression}" + (
        "{% endfor %}{% endfor %}"
    )


def test_harmony_takes_a_default_that_is_no_string():
    model = model_with(each_parameter("{{ 'default: ' + p.default if p.enum }}") + HARMONY)
    parameter = {"type": "integer", "enum": [1, 2], "default": 1}
    tool = {"name": "f", "parameters": {"properties": {"x": parameter}}}
    assert prompt_of(model, tools=[tool]).startswith("default: 1<")


def test_a_template_that_fails_on_a_schema_gets_a_simpler_one():
    template = each_parameter("{{ p.type + ': ' + p.description }}")
    model = model_with(template + model_of().tokenizer.chat_template)
    tool = {"name": "f", "parameters": {"properties": {"x": {"type": ["string", "null"]}}}}
    prompt = prompt_of(model, tools=[tool, {"name": "g"}])
    assert prompt.startswith('any: {"type": ["string", "null"]}')
