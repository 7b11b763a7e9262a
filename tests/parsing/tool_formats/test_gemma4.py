"""The format of Gemma 4."""

import random

import pytest
from pydantic import BaseModel, ConfigDict, Field

from tests.inputs.templates import (
    EARLY_GEMMA,
    GEMMA,
    TOOLS,
    spelled,
    tokenizer_for,
    tokenizer_of,
)
from tests.parsing.scripted import (
    ALL,
    LAUNCH,
    NUMBER,
    REQUIRED,
    Model,
    calls_of,
    every_marker,
    model_with,
    prompt_of,
    summary,
    turn,
)
from trtgen import TrtgenError

GEMMA_DECLARED = {
    "start_anchor": "<|turn>assistant",
    "fields": {
        "thinking": {"open": "<|channel>thought\n", "close_pattern": r"<channel\|>\s*"},
        "content": {"close": "<turn|>"},
        "tool_calls": {
            "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
            "close": "<tool_call|>",
            "repeats": True,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


class Fleet(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    Port: str | None = None
    escort: "Fleet | None" = None
    depths: list[int] = Field(min_length=2, max_length=3)
    cargo: dict[str, bool] = {}
    sign: str = Field("ab", pattern="^[ab]{2}$")


def test_gemma_goes_on_after_the_results_of_a_turn_with_text():
    calls = "".join(f'<|tool_call>call:{name}{{a:<|"|>b<|"|>}}<tool_call|>' for name in "fg")
    results = "".join(f"<|tool_response>Done{name}<tool_response|>" for name in "gf")
    prompt = prompt_of(model_with(GEMMA), turn("b"), tools=TOOLS)
    assert prompt.endswith(f"<|turn>assistant<|channel>thought\nb<channel|>b{calls}{results}")
    prompt = prompt_of(model_with(EARLY_GEMMA), turn("b"))
    assert prompt.endswith(f"<|turn>assistant<|channel>thought\nb\n\nb<channel|>{calls}{results}")


@pytest.mark.parametrize("declared", [None, GEMMA_DECLARED], ids=["told", "declared"])
def test_gemmas_reasoning_and_calls(declared):
    model = Model(tokenizer_of(GEMMA, response_template=declared))
    calls = spelled(tokenizer_for("Gemma 4"), LAUNCH, ALL)
    answer = f"<|channel>thought\nHm.\n<channel|>{calls}"
    for options in {"tools": TOOLS}, REQUIRED:
        assert summary(model.says(answer, **options)) == ("Hm.", "", [LAUNCH, ALL], "tool_calls")
    assert model.allows(answer, **REQUIRED)
    hyphens = "<|tool_call>call:set-sail{jib-2:None}<tool_call|>"
    result = model.says(hyphens, tools=[{"name": "set-sail"}])
    assert calls_of(result) == [("set-sail", {"jib-2": None})]
    assert summary(model.says("a<channel|>b", turn("b"), reasoning_effort="low"))[:2] == ("a", "b")
    assert model.allows("<|channel>thought\na<channel|>12", **NUMBER)
    assert not model.allows("<|channel>thought\n<channel|>12", **NUMBER, reasoning_effort="none")


def test_gemmas_strings_hold_anything():
    model, letters = model_with(GEMMA), model_with(GEMMA, "text").tokenizer.encode
    text, encode = '<|"|>,b:None\\n"}', model.tokenizer.encode
    before = encode('<|tool_call>call:launch{ a key :None, "b": ["\\n"], c:{d:[1,<|"|>')
    answer = before + letters(text) + encode('<|"|>]}}<tool_call|>')
    arguments = {"a key": None, "b": ["\n"], "c": {"d": [1, text]}}
    assert calls_of(model.says(answer, tools=TOOLS)) == [("launch", arguments)]


@every_marker
def test_gemmas_keys_may_be_quoted(markers):
    model = model_with(GEMMA, markers)
    schema = {"properties": {"a": {"type": "integer"}}, "additionalProperties": {"type": "boolean"}}
    options = {"tools": [{"name": "f", "strict": True, "parameters": schema}]}
    answer = "<|tool_call>call:f{'a':1,'http://b,c':true,'':true}<tool_call|>".replace("'", '<|"|>')
    assert model.allows(answer, **options)
    arguments = {"a": 1, "http://b,c": True, "": True}
    assert calls_of(model.says(answer, **options)) == [("f", arguments)]
    assert not model.allows(answer.replace(":1", ":true"), **options)


def test_gemmas_grammar_follows_a_schema_all_the_way_down():
    model, chance = model_with(GEMMA), random.Random(0)
    schema = Fleet.model_json_schema()
    tool = {"name": "f", "parameters": schema["$defs"]["Fleet"] | {"$defs": schema["$defs"]}}
    options = {"tools": [tool | {"strict": True}, {"name": "g"}]}

    def allows(name, arguments):
        return model.allows(spelled(tokenizer_for("Gemma 4"), (name, arguments)), **options)

    inner = {"depths": [1, 2, 3], "Port": None}
    assert allows("f", {"depths": [1, 2], "Port": "a", "cargo": {"b c": True}, "escort": inner})
    for wrong in {"depths": [1]}, {"depths": [1] * 4}, {"cargo": {"a": 1}}, {"escort": {}}:
        assert not allows("f", inner | wrong)
    assert allows("g", {"a": ["b", {"c": 1.5}, None, []]})
    assert model.allows('<|tool_call>call:f{depths:[1,2],sign:"ba"}<tool_call|>', **options)
    for _ in range(10):
        result = model.says(model.wanders(chance, "<|tool_call>call:f", **options), **options)
        assert not result.text and Fleet(**calls_of(result)[0][1])
    with pytest.raises(TrtgenError, match="allows no text"):
        model.input(tools=[{"name": "f", "strict": True, "parameters": {"allOf": [False]}}])
