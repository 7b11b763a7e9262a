"""The XML format of Qwen3-Coder and Qwen3.5."""

import pytest

from tests.inputs.templates import (
    QWEN_3_5,
    TOOLS,
    spelled,
    tokenizer_for,
)
from tests.parsing.scripted import (
    ALL,
    LAUNCH,
    NUMBER,
    REQUIRED,
    Model,
    calls_of,
    every_marker,
    model_of,
    model_with,
    summary,
)


def test_qwen_3_5_thinks_unless_it_is_told_not_to():
    model, calls = model_with(QWEN_3_5, "added"), spelled(tokenizer_for("Qwen XML"), LAUNCH, ALL)
    result = model.says(f"Hm.\n</think>\n\nI will.\n\n{calls}", tools=TOOLS)
    assert summary(result) == ("Hm.", "I will.", [LAUNCH, ALL], "tool_calls")
    assert summary(model.says(calls, tools=TOOLS, reasoning_effort="none"))[:3] == (
        None,
        "",
        [LAUNCH, ALL],
    )
    assert model.allows("Hm.\n</think>\n\n12", **NUMBER) and not model.allows("12", **NUMBER)


CALL = (
    "<tool_call>\n<function=launch>\n<parameter=name>\na\n</parameter>\n"
    "<parameter=masts>\n2\n</parameter>\n</function>\n</tool_call>"
)
CALLED = [("launch", {"name": "a", "masts": 2})]


@every_marker
@pytest.mark.parametrize(
    ("tags", "count"),
    [
        ("</parameter>\n", 1),
        ("</parameter>\n", 2),
        ("</function>\n", 1),
        ("\n</function>\n</tool_call>", 1),
        ("\n", 99),
    ],
)
def test_a_call_that_lacks_some_tags(tags, count, markers):
    result = model_of("Qwen XML", markers).says(CALL.replace(tags, "", count), tools=TOOLS)
    assert summary(result)[1:3] == ("", CALLED)


def test_a_call_without_its_opening_after_some_text():
    answer = "I will.\n" + CALL.removeprefix("<tool_call>")
    assert summary(model_of("Qwen XML").says(answer, tools=TOOLS))[1:3] == ("I will.", CALLED)


@every_marker
def test_a_value_may_hold_tags(markers):
    model = model_of("Qwen XML", markers)
    call = "launch", {"name": '\nx = "</parameter>"\n</function>\n<parameter=masts>\n', "masts": 1}
    answer = spelled(model.tokenizer, call)
    assert model.allows(answer, **REQUIRED)
    for options in REQUIRED, {"tools": TOOLS}:
        assert calls_of(model.says(answer, **options)) == [call]


def test_the_end_of_a_parameter_may_be_a_token():
    tokenizer = tokenizer_for("Qwen XML")
    tokenizer.add_tokens(["</parameter>"], special_tokens=True)
    model, answer = Model(tokenizer), spelled(tokenizer, LAUNCH)
    assert model.allows(answer, **REQUIRED)
    assert calls_of(model.says(answer, **REQUIRED)) == [LAUNCH]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("crew", "['mate', {'a': None}]", ["mate", {"a": None}]),
        ("crew", "[mate]", "[mate]"),
        ("crew", "{1, 2}", "{1, 2}"),
        ("name", "['mate']", "['mate']"),
    ],
)
def test_a_list_may_be_written_as_python_prints_it(key, text, value):
    answer = f"<tool_call><function=launch><parameter={key}>\n{text}\n</parameter></function>"
    assert calls_of(model_of("Qwen XML").says(answer, tools=TOOLS)) == [("launch", {key: value})]


def test_a_malformed_schema_still_gives_its_types():
    tool = {"name": "launch", "parameters": {"properties": {"masts": {"type": "string"}, "x": 7}}}
    result = model_of("Qwen XML").says(CALL, tools=[tool])
    assert calls_of(result) == [("launch", {"name": "a", "masts": "2"})]
