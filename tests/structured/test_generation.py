"""Grammars and bad words, through a Generator with a random model."""

import asyncio
import json
import math
import re
from typing import Annotated, Literal

import numpy as np
import psutil
import pydantic
import pytest

from tests.checkpoints import logits_of
from tests.loaders import running_ahead
from trtgen import BatchError, Generator, TrtgenError
from trtgen.generator import outcomes_of
from trtgen.option_values import MAX_BAD_WORDS
from trtgen.structured.limits import MAX_GRAMMAR_LENGTH

HI = [{"role": "user", "content": "Hi"}]
SAMPLED = {"temperature": 1.5, "max_new_tokens": 300}


class Sail(pydantic.BaseModel, extra="forbid"):
    kind: Literal["sail"]
    masts: Annotated[int, pydantic.Field(ge=1, le=5)]


class Steam(pydantic.BaseModel, extra="forbid"):
    kind: Literal["steam"]


class Ship(pydantic.BaseModel, extra="forbid"):
    name: Annotated[str, pydantic.Field(max_length=5)]
    drive: Annotated[Sail | Steam, pydantic.Field(discriminator="kind")]
    flags: Annotated[list[bool], pydantic.Field(max_length=2)]


@pytest.fixture(scope="module")
def spelling(spelling_engine, device):
    with running_ahead(spelling_engine, device) as generator:
        yield generator


def answers(generator, count=6, prompt="a", **options):
    results = generator.generate([prompt] * count, **SAMPLED | options)
    assert {result.finish_reason for result in results} == {"stop"}
    return [result.text for result in results]


@pytest.mark.parametrize(
    "schema", [Ship, Ship.model_json_schema(), json.dumps(Ship.model_json_schema())], ids=type
)
def test_even_a_random_model_keeps_to_a_schema(spelling, schema):
    blanks = dict.fromkeys(spelling.encode(" \t\n"), -9)
    for text in answers(spelling, 3, json_schema=schema, logit_bias=blanks, presence_penalty=0.5):
        Ship.model_validate_json(text)


def test_blanks_in_json_have_an_end(spelling):
    blanks = dict.fromkeys(spelling.encode(" \n"), 50)
    assert answers(spelling, 1, json_schema={"const": [1]}, logit_bias=blanks)[0].strip()[-1] == "]"


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"[0-9]{2}/é\.\n"}, r"[0-9]{2}/é\.\n"),
        ({"regex": ""}, ""),
        ({"choices": ["ab", "abc", '"\\\n😀\x7f']}, 'abc?|"\\\\\n😀\x7f'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"regex": "a b [.,]", "prompt": HI}, "a b [.,]"),  # no space is tidied away
    ],
)
def test_the_other_structures(spelling, options, pattern):
    assert all(re.fullmatch(pattern, text) for text in answers(spelling, **options))


def test_each_token_is_the_best_that_is_allowed(spelling, spelling_model):
    prompt, letters = spelling.encode("Hello"), spelling.encode("abcdefgh")
    result = spelling.generate(prompt, regex="[a-h]{30}", logprobs=0)
    logits = logits_of(spelling_model, prompt + result.token_ids)[len(prompt) - 1 : -2]
    chosen = logits[np.arange(30), result.token_ids[:-1]]
    np.testing.assert_allclose(chosen, logits[:, letters].max(axis=1), atol=1e-3)
    own = chosen - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(result.logprobs[:-1], own, atol=1e-3)


def test_seeded_streams_with_and_without_grammars_share_a_batch(spelling):
    mixes = [{"regex": "[a-z]{9}"}, {}, {"choices": ["yes", "no"]}, {"bad_words": list("aeiou")}]
    mixes = [mix | {"temperature": 1, "seed": 5, "max_new_tokens": 12} for mix in mixes]

    async def read(mix):
        return "".join([chunk.text async for chunk in spelling.astream([5], **mix)])

    async def together():
        return await asyncio.gather(*map(read, mixes))

    assert asyncio.run(together()) == [spelling.generate([5], **mix).text for mix in mixes]


def test_no_option_ends_an_answer_early_or_keeps_it_from_ending(spelling):
    (end,), (x,) = spelling.encode("<|im_end|>"), spelling.encode("x")
    eager = {"regex": "a{2,6}", "logit_bias": {end: math.inf}}
    assert answers(spelling, 1, **eager) == ["aa"]
    assert answers(spelling, 1, **eager, min_new_tokens=4) == ["aaaa"]
    assert answers(spelling, 1, **eager, min_new_tokens=9) == ["aaaaaa"]
    assert answers(spelling, 1, **eager, ignore_eos=True) == ["aaaaaa"]
    assert answers(spelling, 1, **eager, stop="<|im_start|>") == ["aa"]
    assert answers(spelling, 1, regex="a", logit_bias={end: -math.inf}) == ["a"]
    assert answers(spelling, 1, regex="[ax]a", stop_token_ids=[x], logit_bias={x: 99}) == ["aa"]
    assert spelling.generate("a", regex="a{9}", max_new_tokens=3).finish_reason == "length"


def test_tokens_without_text_never_come(spelling, spelling_model):
    textless = dict.fromkeys(range(256, spelling_model.config.vocab_size), 99)
    result = spelling.generate("a", regex="(?s).{5}", logit_bias=textless)
    assert len(result.text) == 5 and max(result.token_ids[:-1]) < 256


def test_a_dead_end_fails_only_its_own_request(spelling):
    (x,) = spelling.encode("x")
    with pytest.raises(BatchError) as raised:
        spelling.generate(["a"] * 24, regex="ax|bb", stop_token_ids=[x], temperature=100)
    outcomes = {str(outcome)[:29] for outcome in raised.value.results}
    assert outcomes == {"bb", "No token is allowed after 'a'"}


def test_a_grammar_that_is_too_ambiguous_fails_its_request(spelling):
    rules = "".join(f'r{n}: "a" "b" "{n}"\n' for n in range(2100))
    grammar = f'start: "x" "y" ({" | ".join(f"r{n}" for n in range(2100))})\n{rules}'
    with pytest.raises(ValueError, match=r"too many|too complex|items"):
        spelling.generate("a", grammar=grammar)
    assert spelling.generate("a", choices=["b"]).text == "b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "string", "pattern": "(a"}}, '"pattern"'),
        ({"json_schema": {"type": "ship"}}, "not valid at type"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#"}}, "allows no text"),
        ({"json_schema": {"const": math.nan}}, "json_schema"),
        ({"json_schema": {"const": {1}}}, "json_schema"),
        ({"json_schema": "{"}, "json_schema"),
        ({"json_schema": "[" * 10**5}, "json_schema"),
        ({"json_schema": int}, "json_schema must be"),
        ({"regex": "a("}, "regex.*unclosed"),
        ({"regex": "\ud800"}, "regex"),
        ({"regex": "a" * MAX_GRAMMAR_LENGTH}, f"at most {MAX_GRAMMAR_LENGTH}"),
        ({"grammar": "start: ship"}, "grammar.*ship"),
        ({"grammar": ""}, "grammar"),
        ({"choices": []}, "choices"),
        ({"choices": ["a"], "regex": "a"}, "one of regex and choices"),
        ({"choices": ["a"], "stop": "a"}, "stop cannot"),
        ({"choices": ["a"], "eos_token_id": []}, "end token"),
        ({"bad_words": ["a"] * (MAX_BAD_WORDS + 1)}, "bad_words"),
        ({"bad_words": [""]}, "bad_words"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
    ],
)
def test_what_cannot_be_enforced_is_refused(spelling, options, message):
    with pytest.raises(TrtgenError, match=f"(?s){message}") as raised:
        spelling.generate("a", **options)
    assert isinstance(raised.value, ValueError) and "%json" not in str(raised.value)


def test_masks_need_a_tokenizer(tiny):
    for options in {"regex": "a"}, {"bad_words": "a"}:
        with pytest.raises(TrtgenError, match="tokenizer"):
            tiny.generate([5], **options)


def test_bad_words_never_come_and_all_else_does(spelling):
    options = {"logit_bias": dict.fromkeys(spelling.encode("ab"), 99), "temperature": 4, "seed": 0}
    text = spelling.generate("a", bad_words=["bb", "aaa"], max_new_tokens=99, **options).text
    assert {text[at : at + 3] for at in range(97)} == {"aab", "aba", "baa", "bab"}
    assert set(answers(spelling, regex="[ab]{3}", bad_words=["aa", "bb"])) <= {"aba", "bab"}


def test_speculation_keeps_to_the_grammar(spelling, spelling_engine, device):
    options = {"regex": "(abc[de]){20}", "frequency_penalty": 0.1, "bad_words": "eabce"}
    expected = spelling.generate("abcdabceabcdabce", **options)
    with Generator(spelling_engine, device, speculate="ngram") as generator:
        generator._loop.executor.seconds = lambda *_: 1.0  # so that drafts always pay
        result = generator.generate("abcdabceabcdabce", **options)
    assert result.text == expected.text and result.timings.acceptance_rate > 0


def test_no_child_outlives_its_generator(spelling_engine):
    before = set(psutil.Process().children())
    with Generator(spelling_engine, "cpu") as generator:
        assert generator.generate("a", regex="b").text == "b"
        (child,) = set(psutil.Process().children()) - before
    assert not child.is_running()


def test_an_answer_that_breaks_its_schema_is_an_error_in_every_interface(spelling):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    blanks = dict.fromkeys(spelling.encode(" \t\n"), -99)
    good = {"json_schema": twins, "logit_bias": blanks}
    bad = good | {"json_schema": twins | {"uniqueItems": True}}
    chunks = []

    async def astream():
        async for chunk in spelling.astream("a", **bad):
            chunks.append(chunk)

    for call in (
        lambda: spelling.generate("a", **bad),
        lambda: spelling.chat(HI, **bad),
        lambda: chunks.extend(spelling.stream("a", **bad)),
        lambda: asyncio.run(spelling.agenerate("a", **bad)),
        lambda: asyncio.run(astream()),
    ):
        with pytest.raises(TrtgenError, match=r'"uniqueItems".*\[1,1\]'):
            call()
    assert chunks and not any(chunk.finish_reason for chunk in chunks)

    prompts = [{"prompt": "a"} | options for options in (bad, good, bad | {"max_new_tokens": 2})]
    with pytest.raises(BatchError) as raised:
        spelling.generate(prompts)
    for failed, whole, cut in raised.value.results, outcomes_of(spelling, prompts):
        assert "uniqueItems" in str(failed)
        assert (whole.text, whole.finish_reason, cut.finish_reason) == ("[1,1]", "stop", "length")
