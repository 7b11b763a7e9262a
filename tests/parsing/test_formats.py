"""What is particular to the formats of gpt-oss, Gemma 4 and Qwen3.5."""

import json
import random
from functools import cache

import pytest
from pydantic import BaseModel, ConfigDict, Field

from tests.checkpoints import HI
from tests.inputs.kinds import CHATML
from tests.inputs.templates import (
    EARLY_GEMMA,
    GEMMA,
    HARMONY,
    QWEN_3_5,
    TOOLS,
    spelled,
    tokenizer_for,
    tokenizer_of,
)
from tests.parsing.test_answers import (
    ALL,
    LAUNCH,
    STRICT,
    Model,
    Ship,
    calls_of,
    check_every_split,
    every_marker,
    summary,
)
from trtgen import TrtgenError

NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>I will.{NEXT}"
HEADERS = [
    "<|channel|>commentary to=functions.launch <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.launch<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.launch<|message|>",
    " to=functions.launch<|channel|>commentary json<|message|>",
]
SMALL = '{"name": "a", "masts": 2}'
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
NUMBER = {"json_schema": {"type": "integer"}}


@cache
def model_with(template, markers="special"):
    return Model(tokenizer_of(template, markers))


def prompt_of(model, messages=HI, **options):
    return model.tokenizer.decode(model.input(messages, **options).prompt)


def turn(text, results="Done"):
    """A question, an answer with all three parts, and its calls' results in the other order."""
    calls = [{"id": name, "function": {"name": name, "arguments": {"a": text}}} for name in "fg"]
    return [
        {"role": "user", "content": text},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": results + name} for name in "gf"),
    ]


@every_marker
def test_channels_give_the_reasoning_and_the_text(markers):
    def says(answer, *messages, **options):
        return summary(model_with(HARMONY, markers).says(answer, *messages, **options))[:2]

    assert says(f"{THOUGHT}{FINAL} a to=b ") == ("Hm.", " a to=b ")
    assert says(f"{THOUGHT}{PREAMBLE}{THOUGHT}{FINAL}a") == ("Hm.\n\nHm.", "I will.\n\na")
    assert says("<|channel|>final <|constrain|>JSON<|message|>{}") == (None, "{}")
    assert says(" No header ") == (None, " No header ")
    assert says(f"{THOUGHT}<|channel|>final No body") == ("Hm.", "<|channel|>final No body")
    assert says(f"<|start|>assistant{FINAL}a", add_generation_prompt=False) == (None, "a")
    begun = [*HI, {"role": "assistant", "content": "So"}]
    assert says(" to=a", begun, continue_final_message=True) == (None, " to=a")


def test_an_answer_that_is_cut_off_shows_no_header():
    model, answer = model_with(HARMONY), f"{THOUGHT}{FINAL}a"
    for count in range(1, len(model.tokenizer.encode(answer))):
        result = model.says(answer, max_new_tokens=count)
        assert result.text == "" and "Hm.".startswith(result.reasoning or "")


@every_marker
@pytest.mark.parametrize("header", HEADERS)
def test_a_message_to_a_function_is_a_call(header, markers):
    model, call = model_with(HARMONY, markers), f"{header}{json.dumps(LAUNCH[1])}"
    result = model.says(f"{THOUGHT}{PREAMBLE}{call}<|call|>more", tools=TOOLS)
    assert summary(result) == ("Hm.", "I will.", [LAUNCH], "tool_calls")
    for broken in call[:-9], call.replace("launch", "sink"), call.replace("3,", "3,,"):
        assert summary(model.says(THOUGHT + broken, tools=TOOLS)) == ("Hm.", broken, [], "stop")
    assert model.says(call).text == call

    for options in REQUIRED, {"tools": STRICT}, {"tools": STRICT} | NUMBER:
        assert model.allows(header + SMALL, **options)
        assert model.allows(THOUGHT + header + SMALL, **options)
        assert not model.allows(header + "{}", **options)
    model.says(header + SMALL, **REQUIRED)
    deltas = [d.name or d.arguments for chunk in model.chunks for d in chunk.tool_calls]
    assert deltas == ["launch", *SMALL]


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


@every_marker
def test_a_schema_applies_only_to_the_final_channel(markers):
    model = model_with(HARMONY, markers)
    assert model.allows(f"{THOUGHT}{FINAL}12", **NUMBER) and model.allows(f"{FINAL}12", **NUMBER)
    for wrong in "12", f"{FINAL}a", THOUGHT, f"{PREAMBLE}{FINAL}12":
        assert not model.allows(wrong, **NUMBER)
    assert model.says(f"{THOUGHT}{FINAL} a ", choices=[" a "]).text == " a "
    assert model.allows(f"{THOUGHT}{PREAMBLE}{FINAL}a", tools=STRICT)
    assert not model.allows(f"{FINAL}a", **REQUIRED)
    assert not model.allows(HEADERS[0] + SMALL, tools=TOOLS, tool_choice="launch_all")

    begun = {"messages": [*HI, {"role": "assistant", "content": "So"}]}
    begun["continue_final_message"] = True
    assert model.allows("12", **begun, **NUMBER)
    assert model.allows(call := NEXT + HEADERS[0] + SMALL, **begun, **REQUIRED)
    assert summary(model.says(call, **begun, **REQUIRED))[1:3] == (
        "",
        [("launch", json.loads(SMALL))],
    )


@every_marker
def test_whatever_the_grammar_allows_in_channels_is_a_valid_call(markers):
    model, chance = model_with(HARMONY, markers), random.Random(0)
    for _ in range(8):
        result = model.says(model.wanders(chance, **REQUIRED), **REQUIRED)
        ((name, arguments),) = calls_of(result)
        assert not result.text and (Ship(**arguments) if name == "launch" else arguments == {})


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_channels_are_the_same_for_every_split(choice):
    calls = [header + SMALL for header in HEADERS]
    pieces = "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|", " to="
    words = [*calls, *HEADERS, THOUGHT, THOUGHT, PREAMBLE, FINAL, NEXT, *pieces, *' \n{}"\\a']
    check_every_split(model_with(HARMONY, "text"), words, choice)


@pytest.mark.parametrize(
    ("effort", "written"), [(None, "medium"), ("none", "low"), ("high", "high"), ("max", "high")]
)
def test_harmony_gets_an_effort_that_it_knows(effort, written):
    assert f"Reasoning: {written}<" in prompt_of(model_with(HARMONY), reasoning_effort=effort)


def test_earlier_turns_in_harmony():
    calls = (
        f'<|start|>assistant to=functions.{name}<|channel|>commentary json<|message|>{{"a": "b"}}'
        f"<|call|><|start|>functions.{name} to=assistant<|channel|>commentary<|message|>Done{name}"
        "<|end|>"
        for name in "fg"
    )
    thought = "<|start|>assistant<|channel|>analysis<|message|>b\n\nb<|end|>"
    prompt = prompt_of(model_with(HARMONY), turn("b"), tools=TOOLS)
    assert prompt.endswith(f"user<|message|>b<|end|>{thought}{''.join(calls)}<|start|>assistant")


def test_gemma_goes_on_after_the_results_of_a_turn_with_text():
    calls = "".join(f'<|tool_call>call:{name}{{a:<|"|>b<|"|>}}<tool_call|>' for name in "fg")
    results = "".join(f"<|tool_response>Done{name}<tool_response|>" for name in "gf")
    prompt = prompt_of(model_with(GEMMA), turn("b"), tools=TOOLS)
    assert prompt.endswith(f"<|turn>assistant<|channel>thought\nb<channel|>b{calls}{results}")
    prompt = prompt_of(model_with(EARLY_GEMMA), turn("b"))
    assert prompt.endswith(f"<|turn>assistant<|channel>thought\nb\n\nb<channel|>{calls}{results}")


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


class Fleet(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    Port: str | None = None
    escort: "Fleet | None" = None
    depths: list[int] = Field(min_length=2, max_length=3)
    cargo: dict[str, bool] = {}
    sign: str = Field("ab", pattern="^[ab]{2}$")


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
    with pytest.raises(TrtgenError, match=r"cannot be enforced.*not"):
        model.input(tools=[{"name": "f", "strict": True, "parameters": {"not": {}}}])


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


def test_olmo_3_opens_its_reasoning_with_plain_text_and_never_names_the_end():
    model = model_with(CHATML + "<think>", "text")
    assert summary(model.says("Hm.\n</think>\n\na"))[:2] == ("Hm.", "a")
    assert model.allows("Hm.\n</think>\n\n12", **NUMBER) and not model.allows("12", **NUMBER)
