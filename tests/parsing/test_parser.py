"""Reading tool calls in every format."""

import re

import pytest

from tests.checkpoints import HI
from tests.inputs.kinds import make
from tests.inputs.templates import (
    CALLS,
    GEMMA,
    HARMONY,
    MARKERS,
    TOOLS,
    spelled,
)
from tests.parsing.scripted import (
    ALL,
    LAUNCH,
    REQUIRED,
    STRICT,
    Model,
    calls_of,
    check_every_split,
    every_format,
    every_marker,
    model_of,
    model_with,
    summary,
)


@every_format
@every_marker
def test_calls_come_back_as_the_template_writes_them(form, markers):
    model = model_of(form, markers)
    calls, text = ([LAUNCH], "") if form == "Llama 3" else ([LAUNCH, ALL], "I will.")
    answer = f"<think>\nHm, <b>.\n</think>\n\n{text}\n{spelled(model.tokenizer, *calls)}\n"
    result = model.says(answer, tools=TOOLS)
    assert summary(result) == ("Hm, <b>.", text, calls, "tool_calls")
    assert len({call.id for call in result.tool_calls}) == len(calls)
    assert calls_of(model.says(answer, tools=TOOLS, parallel_tool_calls=False)) == [LAUNCH]
    assert summary(model.says(" No {call}. ", tools=TOOLS)) == (None, " No {call}. ", [], "stop")

    # The answer goes back in as it came out.
    reply = {"role": "tool", "tool_call_id": "call_of_another_model", "content": "Done"}
    prompt = model.input([*HI, result.message | {"content": None}, reply], tools=TOOLS).prompt
    rendered = model.tokenizer.decode(prompt).replace(result.tool_calls[0].id, "a23456789")
    assert spelled(model.tokenizer, LAUNCH)[:-1] in rendered
    assert ("call_of_another_model" in rendered) != form.startswith("Mistral")


@every_format
@every_marker
def test_a_call_that_does_not_parse_is_text(form, markers):
    model = model_of(form, markers)
    good = spelled(model.tokenizer, LAUNCH)
    broken = [good[:50], good.replace("launch", "sink")]
    if form == "Qwen XML":
        broken.append(good.replace("<parameter=name>", "name"))
    else:
        broken += good.replace("3,", "3,,"), good.replace("3", "NaN")
    for answer in broken:
        assert summary(model.says(answer, tools=TOOLS)) == (None, answer, [], "stop")
    assert not model.says(good, tools=TOOLS, tool_choice="none").tool_calls


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"masts": 1}, "name": "launch"}</tool_call>',
        '{"type": "function", "name": "launch", "parameters": {"masts": 1}}',
        ' {"name":"launch","arguments":"{\\"masts\\": 1}"} </tool_call> ',
    ],
)
def test_models_vary_the_json(body):
    assert summary(model_of().says(f"<tool_call>{body}", tools=TOOLS))[1:3] == (
        "",
        [("launch", {"masts": 1})],
    )


@every_marker
def test_a_marker_in_an_argument_is_text(markers):
    model, call = model_of("Hermes", markers), ("launch", {"name": "</tool_call> <think>"})
    assert calls_of(model.says(spelled(model.tokenizer, call), tools=TOOLS)) == [call]


def test_a_marker_that_is_spelled_out_is_text():
    model, answer = model_of(), "<think>a</think>" + spelled(model_of().tokenizer, ALL)
    letters = model_of(markers="text").tokenizer.encode(answer)
    assert summary(model.says(letters, tools=TOOLS)) == (None, answer, [], "stop")


@every_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_parts_are_the_same_for_every_split(form, choice):
    model = model_of(form, "text")
    one, two = spelled(model.tokenizer, ALL), spelled(model.tokenizer, LAUNCH, ALL)
    words = [one, one, two, two[:60], *MARKERS, *' \n{}[]"\\<,a', "</th", "launch"]
    check_every_split(model, words, choice)


def test_an_answer_that_needs_no_parser_has_none():
    assert model_of().input(reasoning_effort="none").answer is None
    assert Model(make("byte level")).input().answer is None


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (HARMONY, "<|call|>"),
        (HARMONY, "<|return|>"),
        (GEMMA, "<turn|>"),
        (GEMMA, "<|tool_response>"),
    ],
    ids=["call", "return", "turn", "response"],
)
def test_a_turn_ends_though_the_configs_do_not_name_its_token(template, name):
    assert summary(model_with(template).says(f"a{name}b")) == (None, "a", [], "stop")


@pytest.mark.parametrize("form", ["Hermes", "Qwen XML", "Gemma 4"])
@every_marker
def test_a_call_that_lacks_a_marker(form, markers):
    model = model_of(form, markers)
    call = spelled(model.tokenizer, LAUNCH)
    opening, *_, closing = re.findall(r"<[|/]?tool_call\|?>", call)
    bare = call.removeprefix(opening).removesuffix(closing)
    for answer in opening + bare, bare + closing, bare:
        assert summary(model.says(answer, tools=TOOLS)) == (None, "", [LAUNCH], "tool_calls")
    for answer in opening + bare + call, bare + closing + call, call + bare + closing:
        assert summary(model.says(answer, tools=TOOLS))[1:3] == ("", [LAUNCH, LAUNCH])
    for quoted in f"Write {bare}", f"{bare} would do.":
        assert summary(model.says(quoted, tools=TOOLS)) == (None, quoted, [], "stop")


@pytest.mark.parametrize("form", ["Mistral", "Mistral with ids"])
@every_marker
def test_a_name_never_gets_the_arguments_of_the_next_call(form, markers):
    model = model_of(form, markers)
    call = spelled(model.tokenizer, LAUNCH)
    for broken in "[TOOL_CALLS]launch_all", "[TOOL_CALLS]launch_all[ARGS]":
        assert summary(model.says(broken + call, tools=TOOLS))[1:3] == (broken, [LAUNCH])
    prose = '[TOOL_CALLS]launch is wrong for {"masts": 1}'
    assert summary(model.says(prose, tools=TOOLS))[1:3] == (prose, [])
    assert calls_of(model.says(call.replace("[ARGS]", ""), tools=TOOLS)) == [LAUNCH]


def test_a_structured_text_is_never_a_call():
    answer = '{"name": "launch_all", "arguments": {}}'
    assert model_of().says(answer, tools=TOOLS, json_schema={"type": "object"}).text == answer


@pytest.mark.parametrize("form", [form for form in CALLS if form != "Llama 3"])
@every_marker
def test_a_call_in_the_reasoning_counts_if_it_ends_the_answer(form, markers):
    model = model_of(form, markers)
    call = spelled(model.tokenizer, LAUNCH, ALL)
    thought = f"<think>Hm.\n{call}"
    for answer in thought, f"{thought}\n</think>\n":
        assert summary(model.says(answer, tools=TOOLS)) == ("Hm.", "", [LAUNCH, ALL], "tool_calls")

    draft = f"{thought} No.</think>Yes."
    assert summary(model.says(draft, tools=TOOLS)) == (f"Hm.\n{call} No.", "Yes.", [], "stop")
    length = len(model.tokenizer.encode(thought))
    assert not model.says(thought, tools=TOOLS, max_new_tokens=length).tool_calls
    abandoned = f"<think>{call[:-30]}</think>{call}"
    assert calls_of(model.says(abandoned, tools=TOOLS)) == [LAUNCH, ALL]

    if markers != "text":
        for options in REQUIRED, {"tools": STRICT}:
            assert model.allows(thought, **options)
            assert calls_of(model.says(thought, **options)) == [LAUNCH, ALL]
        assert model.allows(draft, tools=STRICT)
        assert not model.allows(thought.replace("launch", "sink"), tools=STRICT)


@every_format
def test_a_number_keeps_its_digits(form):
    model = model_of(form)
    tool = {"name": "f", "parameters": {"properties": {"x": {"type": "number"}}}}
    for number in "1e999", "0.10000000000000000001", "-0":
        answer = spelled(model.tokenizer, ("f", {"x": 777})).replace("777", number)
        for choice in "auto", "required":
            result = model.says(answer, tools=[tool], tool_choice=choice)
            assert [call.arguments for call in result.tool_calls] == [f'{{"x": {number}}}']
        assert model.input([*HI, result.message], tools=[tool]).prompt


@pytest.mark.parametrize("form", ["Hermes", "Qwen XML", "Gemma 4"])
@every_marker
def test_a_replacement_character_stays_before_its_marker(form, markers):
    model = model_of(form, markers)
    call = "launch", {"name": "a\ufffd", "masts": 1}
    answer = f"<think>b\ufffd</think>c\ufffd{spelled(model.tokenizer, call)}"
    for tools in TOOLS, STRICT:
        assert summary(model.says(answer, tools=tools))[:3] == ("b\ufffd", "c\ufffd", [call])
