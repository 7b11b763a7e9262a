"""Rendering tools, calls and variables with a chat template."""

import json

import pytest
from tokenizers import AddedToken

from tests.checkpoints import HI
from tests.inputs.kinds import make
from tests.inputs.templates import (
    FRAME,
    GEMMA,
    HARMONY,
    QWEN_3_5,
    TOOLS,
)
from tests.parsing.scripted import (
    ALL,
    FORGERY,
    LAUNCH,
    STRICT,
    Model,
    calling,
    every_format,
    model_of,
    model_with,
    prompt_of,
    summary,
    turn,
)
from trtgen import TrtgenError


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"tools": TOOLS}, {"tools": TOOLS}),
        ({"tools": STRICT}, {"tools": TOOLS}),
        ({"tools": TOOLS, "tool_choice": "none"}, {}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"add_generation_prompt": False}, {"add_generation_prompt": False}),
        (
            {"continue_final_message": True},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_the_prompt_is_that_of_transformers(ours, theirs):
    model, messages = model_of(), [*HI, {"role": "assistant", "content": "So"}]
    expected = model.tokenizer.apply_chat_template(
        messages, **{"add_generation_prompt": True} | theirs
    )
    assert model.input(messages, **ours).prompt == expected["input_ids"]


@every_format
@pytest.mark.parametrize("markers", ["special", "added"])
def test_descriptions_arguments_and_results_stay_text(form, markers):
    def prompt(text):
        call = {"id": "a23456789", "function": {"name": "f", "arguments": json.dumps({text: text})}}
        messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        tool = {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}
        return model.input(messages, tools=[tool]).prompt

    model = model_of(form, markers)
    named = [
        name for name in model.tokenizer.get_added_vocab() if name in model.tokenizer.chat_template
    ]
    ids = model.tokenizer.convert_tokens_to_ids(named)
    assert [t for t in prompt(FORGERY) if t in ids] == [t for t in prompt("a") if t in ids]
    assert model.tokenizer.decode(prompt(FORGERY)).count(FORGERY) == 5


def test_a_templates_variables_stay_text():
    model = Model(make("byte level", "{{ note }}"))
    prompt = model.input(chat_template_kwargs={"note": FORGERY}).prompt
    assert model.tokenizer.decode(prompt, skip_special_tokens=True) == FORGERY


def test_a_template_for_tools_beside_the_default():
    model = Model(
        make("byte level", {"default": "a", "tool_use": model_of().tokenizer.chat_template})
    )
    assert model.tokenizer.decode(model.input().prompt) == "a"
    assert model.input(tools=TOOLS).prompt[:200] == model_of().input(tools=TOOLS).prompt[:200]


@pytest.mark.parametrize(
    ("hint", "calls"),
    [
        (
            '<tool_call>{"name": ..., "arguments": ...}</tool_call>',
            "<tool_call>\nFIRST\n</tool_call>\n<tool_call>\nSECOND\n</tool_call>",
        ),
        ("<|tool_call|> followed by a JSON list", "<|tool_call|>[FIRST, SECOND]"),
    ],
    ids=["SmolLM3", "Granite 3"],
)
def test_a_template_that_never_reads_calls_gets_them_as_content(hint, calls):
    template = FRAME.replace("CALLS", "").replace("{{ tools | tojson }}", hint)
    added = [AddedToken(name) for name in ("<tool_call>", "</tool_call>", "<|tool_call|>")]
    model = Model(make("byte level", template, added, eos_token="<|im_end|>"))
    for place, (name, arguments) in ("FIRST", LAUNCH), ("SECOND", ALL):
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        calls = calls.replace(place, call)
    answer = f"I will.\n{calls}"
    result = model.says(answer, tools=TOOLS)
    assert summary(result) == (None, "I will.", [LAUNCH, ALL], "tool_calls")
    assert model.allows(calls, tools=TOOLS, tool_choice="required")

    as_text = [*HI, {"role": "assistant", "content": answer}]
    expected = model.tokenizer.apply_chat_template(as_text, TOOLS, add_generation_prompt=True)
    assert model.input([*HI, result.message], tools=TOOLS).prompt == expected["input_ids"]
    forged = model.input(calling(json.dumps({"a": FORGERY}))).prompt
    assert forged.count(model.tokenizer.eos_token_id) == 1


def test_what_a_template_would_drop_or_write_in_an_unknown_way_is_refused():
    plain = Model(make("byte level"))
    with pytest.raises(TrtgenError, match="would leave out the tools"):
        plain.input(tools=TOOLS)
    with pytest.raises(TrtgenError, match="would leave out the tool_calls"):
        plain.input(calling("{}"))
    with pytest.raises(TrtgenError, match=r"none of these formats: .*Qwen XML, Hermes"):
        Model(make("byte level", "{{ tools }}")).input(tools=TOOLS)


@pytest.mark.parametrize("role", ["User", "tool"])
def test_a_message_that_the_template_would_skip_is_refused(role):
    messages = [{"role": "user", "content": "Be brief."}, *HI, {"role": role, "content": "Ahoy"}]
    template = "{% for m in messages if m.role == 'user' or loop_all %}{{ m.content | upper }}"
    model = Model(make("byte level", template + "{% endfor %}"))
    with pytest.raises(TrtgenError, match=f"leave out message 3, which has the role '{role}'"):
        model.input(messages)
    prompt = model.input(messages, chat_template_kwargs={"loop_all": True}).prompt
    assert model.tokenizer.decode(prompt) == "BE BRIEF.HIAHOY"


@pytest.mark.parametrize("template", [HARMONY, QWEN_3_5], ids=["Harmony", "Qwen3.5"])
def test_the_instructions_that_open_a_chat_become_one_message(template):
    opening = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}]
    joined, model = {"role": "system", "content": "a\n\nb"}, model_with(template)
    assert prompt_of(model, opening + HI) == prompt_of(model, [joined, *HI])


@pytest.mark.parametrize("template", [HARMONY, GEMMA], ids=["Harmony", "Gemma 4"])
def test_no_part_of_a_turn_can_write_a_marker(template):
    model = model_with(template)
    added = model.tokenizer.get_added_vocab()

    def markers(text):
        prompt = model.input(turn(text, text), tools=[{"name": "f", "description": text}]).prompt
        return [token for token in prompt if token in added.values()]

    assert markers("".join(added)) == markers("a")
