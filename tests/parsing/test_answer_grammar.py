"""Enforcing tool calls and schemas in every format."""

import json
import random
from itertools import permutations

import jsonschema
import pytest

from tests.inputs.kinds import CHATML
from tests.inputs.templates import (
    HARMONY,
    TOOLS,
    spelled,
    tokenizer_for,
)
from tests.parsing.scripted import (
    ALL,
    LAUNCH,
    NUMBER,
    STRICT,
    Ship,
    calls_of,
    every_format,
    every_marker,
    model_of,
    model_with,
)
from trtgen.structured.validation import InvalidAnswer, answer_schemas, validate_answer


@every_format
@every_marker
def test_whatever_the_grammar_allows_is_a_valid_call(form, markers):
    model, chance = model_of(form, markers), random.Random(0)
    opening = spelled(model.tokenizer, ALL).partition("launch")[0]
    for start, options in (
        ("", {"tools": TOOLS, "tool_choice": "required"}),
        ("Hm", {"tools": TOOLS, "tool_choice": "launch", "reasoning_effort": "high"}),
        (opening, {"tools": STRICT}),
    ):
        for _ in range(3):
            result = model.says(model.wanders(chance, start, **options), **options)
            assert (result.text, result.finish_reason) == ("", "tool_calls")
            for name, arguments in calls_of(result):
                assert Ship(**arguments) if name == "launch" else arguments == {}
            if start == "Hm":
                assert [call.name for call in result.tool_calls] == ["launch"]
                assert result.reasoning.startswith("Hm")


@every_format
@every_marker
def test_the_grammar_allows_what_the_template_writes(form, markers):
    model, good = model_of(form, markers), ("launch", {"name": "a b", "masts": 2, "rig": "gaff"})
    call, bad = spelled(model.tokenizer, good), spelled(model.tokenizer, ("launch", {"name": "a"}))
    required = {"tools": TOOLS, "tool_choice": "required"}
    schema = {"tools": STRICT, "json_schema": {"type": "object", "required": ["no"]}}
    for options in required, {"tools": STRICT}, schema:
        assert model.allows(call, **options) and not model.allows(bad, **options)
        assert model.allows(f"<think>a</think>\n\n{call}", **options)
        assert calls_of(model.says(call, **options)) == [good]
    assert model.allows("Hello", tools=STRICT) and not model.allows("Hello", **required)
    assert model.allows('{"no": 1}', **schema)
    assert model.says('{"no": 1}', **schema).text == '{"no": 1}'
    if form != "Llama 3":
        two = spelled(model.tokenizer, good, ALL)
        assert model.allows(two, **required)
        assert not model.allows(two, **required, parallel_tool_calls=False)


def test_enforced_arguments_are_streamed_as_they_come():
    model, named = model_of(), {"type": "function", "function": {"name": "launch"}}
    answer = spelled(model.tokenizer, ("launch", {"masts": 2}))
    model.says(answer, tools=TOOLS, tool_choice=named)
    deltas = [(d.name, d.arguments) for chunk in model.chunks for d in chunk.tool_calls]
    assert deltas == [("launch", ""), *((None, character) for character in '{"masts": 2}')]
    cut = model.says(answer, tools=TOOLS, tool_choice=named, max_new_tokens=38)
    assert (cut.tool_calls[0].arguments, cut.finish_reason) == ('{"ma', "length")


@every_marker
def test_a_schema_applies_only_after_the_reasoning(markers):
    model, number = model_of("Hermes", markers), {"json_schema": {"type": "integer"}}
    assert model.allows("<think>a</think>\n\n12", **number) and model.allows("12", **number)
    assert model.allows("a</think>12", **number, reasoning_effort="low")
    assert model.says("<think>a</think>\n\n yes", choices=[" yes"]).text == " yes"
    assert not model.allows("12", **number, reasoning_effort="low")
    assert not model.allows("<think>a</think>b", **number)
    assert not model.allows("<think>a</think>12", **number, reasoning_effort="none")


def test_a_grammar_as_windows_saves_it():
    assert model_of().allows("ab", grammar='\ufeffstart: "a" b\r\n\r\nb: "b"\r\n')


def assert_takes(form, schema, good, bad=(), markers="special"):
    """Check arguments against a strict tool, with their keys written in the order given."""
    model = model_of(form, markers)
    writer = tokenizer_for(form, markers)
    writer.chat_template = writer.chat_template.replace("dictsort", "items")
    options = {"tools": [{"name": "f", "strict": True, "parameters": schema}]}
    for arguments in good:
        answer = spelled(writer, ("f", arguments))
        assert model.allows(answer, **options), arguments
        assert calls_of(model.says(answer, **options)) == [("f", arguments)]
    for arguments in bad:
        assert not model.allows(spelled(writer, ("f", arguments)), **options), arguments


def closed(required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SMALL_NUMBER = {"type": "number", "minimum": 0.5, "maximum": 7.5}


@every_format
def test_arguments_come_in_any_order_and_only_once(form):
    read = closed(["path"], path=STRING, offset=INTEGER, limit=INTEGER)
    values = {"path": "a", "offset": 1, "limit": 2}
    orders = [dict(order) for order in permutations(values.items())]
    assert_takes(form, read, good=orders, bad=[{"limit": 2, "offset": 1}, values | {"x": 1}])
    nested = closed(files={"type": "array", "items": read})
    assert_takes(form, nested, good=[{"files": orders}], bad=[{"files": [{"limit": 2}]}])

    model = model_of(form)
    options = {"tools": [{"name": "f", "parameters": read | {"additionalProperties": True}}]}
    extra = spelled(model.tokenizer, ("f", values | {"zzz": 3}))
    assert model.allows(extra, **options, tool_choice="f")
    assert not model.allows(extra.replace("zzz", "limit"), **options, tool_choice="f")
    invented = spelled(model.tokenizer, ("f", {"a": 3} | values))
    assert not model.allows(invented, **options, tool_choice="f")


@every_format
def test_a_key_with_two_values_keeps_both_and_fails_validation(form):
    model = model_of(form)
    schema = {"type": "object", "additionalProperties": INTEGER}
    options = {"tools": [{"name": "f", "strict": True, "parameters": schema}]}
    answer = spelled(model.tokenizer, ("f", {"yyy": 1, "zzz": 2})).replace("zzz", "yyy")
    result = model.says(answer, **options)
    assert [call.arguments for call in result.tool_calls] == ['{"yyy": 1, "yyy": 2}']
    with pytest.raises(InvalidAnswer, match="the key 'yyy' twice"):
        validate_answer(answer_schemas(None, {"f": schema}), result.text, result.tool_calls)


@every_format
def test_a_tool_beside_a_strict_one_stays_free(form):
    model = model_of(form)
    options = {"tools": [STRICT[1], TOOLS[0]]}
    call = "launch", {"rig": "7", "other": [{"b": 1}], "masts": 99}
    answer = spelled(model.tokenizer, call)
    assert model.allows(answer, **options)
    assert calls_of(model.says(answer, **options)) == [call]


SCHEMAS = {
    "nullable": (
        closed(x={"type": ["string", "null"]}),
        [{"x": "Paris"}, {"x": None}, {"x": "12"}, {"x": '"a"'}, {"x": ""}],
        [],
    ),
    "booleans": (
        closed(x={"type": "boolean"}, y={"const": False}),
        [{"x": True}, {"x": False, "y": False}],
        [{"y": True}, {"x": 1}],
    ),
    "root reference": (
        closed(["name"], name=STRING, child={"$ref": "#"}),
        [{"name": "a", "child": {"child": {"name": "c"}, "name": "b"}}],
        [{"name": "a", "child": {"child": {}}}],
    ),
    "root behind a reference": (
        {"$ref": "#/definitions/a", "definitions": {"a": closed(["x"], x=STRING)}},
        [{"x": "1"}],
        [{}],
    ),
    "root union": (
        {"oneOf": [closed(["x"], x=INTEGER), closed(["y"], y=STRING)]},
        [{"x": 1}, {"y": "2"}],
        [{"x": 1, "y": "2"}, {}],
    ),
    "branches whose lists start alike": (
        {
            "anyOf": [
                closed(["x", "y"], x={"type": "array", "items": INTEGER}, y=INTEGER),
                closed(["x", "z"], x={"type": "array", "items": SMALL_NUMBER}, z=INTEGER),
            ]
        },
        [{"x": [1, 7], "y": 1}, {"x": [1, 7], "z": 1}],
        [{"x": [1, 8], "z": 1}],
    ),
    "branches that differ in a key's type": (
        {
            "anyOf": [
                closed(["x", "kind"], x=STRING, kind={"const": "word"}),
                closed(["x", "kind", "y"], x=INTEGER, kind={"const": "count"}, y=INTEGER),
            ]
        },
        [{"x": "a", "kind": "word"}, {"x": 1, "kind": "count", "y": 2}],
        [{"x": "a", "kind": "word", "y": 2}, {"x": 1, "kind": "count"}],
    ),
    "root intersection": (
        {"allOf": [{"properties": {"x": INTEGER}}, {"required": ["x", "y"]}], "minProperties": 1},
        [{"y": [1], "x": 1}],
        [{"x": 1}, {"x": "a", "y": 1}],
    ),
    "free keys": (
        {"additionalProperties": STRING, "propertyNames": STRING},
        [{}, {"a b": "1", "c": "true"}],
        [],
    ),
    "restricted strings": (
        closed(
            x={"type": "string", "pattern": "^a/.$|z"},
            y={"type": "string", "minLength": 2, "maxLength": 5000},
            z={"anyOf": [{"type": "string", "format": "date"}, INTEGER]},
        ),
        [{"x": 'a/"', "y": "a\nb", "z": "2024-02-29"}, {"x": "..z..", "z": 2024}],
        [{"x": "a/bc"}, {"z": "2023-02-29"}],
    ),
    "tuples and constants": (
        closed(
            x={"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 1},
            y={"enum": [{"a": ["b"]}, 1234567890123456789]},
        ),
        [{"x": [1], "y": {"a": ["b"]}}, {"x": [1, "a"], "y": 1234567890123456789}],
        [{"x": []}, {"x": [1, 2]}, {"y": {"a": []}}, {"y": 1234567890123456768}],
    ),
    "strings that look like other values": (
        closed(x={"enum": ["None", "1", "true", 2, False, None]}),
        [{"x": "None"}, {"x": "1"}, {"x": "true"}, {"x": 2}, {"x": False}],
        [{"x": 3}],
    ),
    "a word or a list": (
        closed(x={"anyOf": [{"const": "all"}, {"type": "array", "items": INTEGER}]}),
        [{"x": "all"}, {"x": [1]}],
        [{"x": "any"}, {"x": ["a"]}],
    ),
    "at least one key": (
        closed(x=INTEGER, y=closed(z=INTEGER) | {"minProperties": 1}) | {"minProperties": 1},
        [{"x": 1}, {"y": {"z": 1}}],
        [{}],
    ),
    "signs in a class": (
        closed(x=STRING | {"pattern": r"^[\w|(]+$"}, y=STRING | {"pattern": r"^[^\d$]$"}),
        [{"x": "a|(", "y": "a"}],
        [{"x": "a b"}, {"y": "$"}],
    ),
    "formats": (
        closed(x=STRING | {"format": "uri"}, y=STRING | {"format": "ipv6"}),
        [{"x": "https://a.org/b_(c)?d=%20#e", "y": "::ffff:1.2.3.4"}],
        [{"x": "a.org"}, {"y": "1::2::3"}],
    ),
    "optional, as zod 3 writes it": (
        closed(x={"anyOf": [{"not": {}}, STRING]}, y={"not": {}}),
        [{"x": "12"}],
        [{"y": 1}],
    ),
    "bounded numbers": (
        closed(x={"type": "number", "exclusiveMinimum": 0}, y={"minimum": 0.05, "maximum": 0.95}),
        [{"x": 5e-05, "y": 0.9}, {"x": 6.022e23}],
        [{"x": 0}, {"x": -5e-05}],
    ),
    "many keys": (
        closed(["k69"], **{f"k{n}": INTEGER for n in range(70)}),
        [{"k68": 1, "k69": 2, "k0": 3}],
        [{"k68": 1}],
    ),
}


@every_format
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_works_in_every_format(form, name):
    schema, good, bad = SCHEMAS[name]
    for arguments in good:
        jsonschema.validate(arguments, schema)
    assert_takes(form, schema, good, bad)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_works_in_harmony(name):
    schema, good, bad = SCHEMAS[name]
    model = model_with(HARMONY)
    header = "<|channel|>commentary to=functions.f<|message|>"
    options = {"tools": [{"name": "f", "strict": True, "parameters": schema}]}
    for arguments in good:
        answer = header + json.dumps(arguments)
        assert model.allows(answer, **options), arguments
        assert calls_of(model.says(answer, **options)) == [("f", arguments)]
    for arguments in bad:
        assert not model.allows(header + json.dumps(arguments), **options), arguments


@every_format
def test_allowed_tools_stay_in_the_prompt(form):
    model = model_of(form)
    subset = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "launch_all"}}]}
    options = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": subset}}
    assert model.input(**options).prompt == model.input(tools=TOOLS).prompt
    assert model.allows("Hello", **options)
    assert model.allows(spelled(model.tokenizer, ALL), **options)
    assert not model.allows(spelled(model.tokenizer, LAUNCH), **options)


@pytest.mark.parametrize("markers", ["special", "text"])
def test_a_schema_cannot_open_the_reasoning_that_is_turned_off(markers):
    thought = "<think>a</think>12"
    model = model_with("{# <think> </think> #}" + CHATML, markers)
    assert model.allows(thought, **NUMBER)
    for off in {"reasoning_effort": "none"}, {"chat_template_kwargs": {"thinking": False}}:
        assert model.allows("12", **NUMBER, **off)
        assert not model.allows(thought, **NUMBER, **off)

    off_by_default = model_with("{{ 'Use <think> and </think>.' if thinking }}" + CHATML, markers)
    assert not off_by_default.allows(thought, **NUMBER)
    assert off_by_default.allows(thought, **NUMBER, chat_template_kwargs={"thinking": True})
