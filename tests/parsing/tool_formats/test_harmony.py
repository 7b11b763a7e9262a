"""The format of gpt-oss."""

import json
import random

import pytest

from tests.checkpoints import HI
from tests.inputs.templates import (
    HARMONY,
    TOOLS,
)
from tests.parsing.scripted import (
    LAUNCH,
    NUMBER,
    REQUIRED,
    STRICT,
    Ship,
    calls_of,
    check_every_split,
    every_marker,
    model_with,
    prompt_of,
    summary,
    turn,
)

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
