"""Options for each prompt, several answers, and filling in the middle, through Generator."""

import asyncio
import json

import pytest

from tests.checkpoints import HI, edit_json, save, tiny_model
from tests.inputs.kinds import make
from tests.inputs.templates import TOOLS, tokenizer_for
from tests.loaders import few_buckets
from trtgen import Generator, TrtgenError
from trtgen.inputs.processor import InputProcessor, ModelInfo
from trtgen.models.conventions import conventions_of


def test_a_prompts_own_options_win(tiny):
    prompts = [[1], {"prompt": [2], "max_new_tokens": 4}, {"prompt": [1], "max_new_tokens": None}]
    short, long = tiny.generate([1], max_new_tokens=2), tiny.generate([2], max_new_tokens=4)
    assert tiny.generate(prompts, max_new_tokens=2) == [short, long, short]
    assert tiny.generate(prompts[1:], max_new_tokens=2) == [long, short]
    assert tiny.generate(prompts[1]) == long
    assert [chunk.token_id for chunk in tiny.stream(prompts[1])] == long.token_ids
    with pytest.raises(TrtgenError, match="no option max_tokens"):
        tiny.generate([[1], {"prompt": [2], "max_tokens": 4}])


def test_n_answers_have_consecutive_seeds(tiny):
    options = {"temperature": 1, "max_new_tokens": 4}
    alone = [tiny.generate([1], seed=seed, **options) for seed in (5, 6, 7)]
    assert alone[0] != alone[1]
    assert tiny.generate([1], n=3, seed=5, **options) == alone
    assert asyncio.run(tiny.agenerate([1], n=1, seed=5, **options)) == alone[:1]
    assert (
        tiny.generate([[1], {"prompt": [1], "n": 3}], n=2, seed=5, **options) == alone[:2] + alone
    )
    with pytest.raises(TrtgenError, match="n must be a whole number from 1"):
        tiny.generate([1], n=0)
    with pytest.raises(TrtgenError, match="A stream has one answer"):
        tiny.stream([1], n=2)


def inputs_for(tokenizer):
    return InputProcessor(ModelInfo(conventions_of("", tokenizer, []), len(tokenizer), 99, 1))


@pytest.mark.parametrize(
    "expected",
    [
        ["<|fim_prefix|>", "a", "<|fim_suffix|>", "b", "<|fim_middle|>"],
        ["<fim_prefix>", "a", "<fim_suffix>", "b", "<fim_middle>"],
        ["▁<PRE>", "▁a", "▁<SUF>", "b", "▁<MID>"],
        ["[SUFFIX]", "b", "[PREFIX]", "a"],
    ],
)
def test_a_suffix(expected):
    tokenizer = make("metaspace", added=[*(t for t in expected if len(t) > 2), "<|file_sep|>"])
    (one,) = inputs_for(tokenizer).process("a", {"suffix": "b"}, streamed=False)
    assert tokenizer.convert_ids_to_tokens(one.prompt) == expected
    assert tokenizer.convert_tokens_to_ids("<|file_sep|>") in one.params.stop_token_ids
    assert inputs_for(tokenizer).encode("a", {"suffix": ""})[0] == tokenizer.encode("a")


def test_a_suffix_that_cannot_be_used():
    for prompt, message in ("a", "fill in the middle"), ([1], "only with a prompt that is text"):
        with pytest.raises(TrtgenError, match=message):
            inputs_for(make("byte level")).process(prompt, {"suffix": "b"}, streamed=False)


@few_buckets()
def test_a_random_model_makes_the_call_that_is_asked_for(tmp_path, device, caplog):
    tokenizer = tokenizer_for("Hermes")
    tokenizer.save_pretrained(folder := save(tiny_model("llama", vocab_size=300), tmp_path / "m"))
    edit_json(folder / "tokenizer_config.json", response_template={"version": 99})
    options = {"tools": TOOLS[1:], "tool_choice": "launch_all", "reasoning_effort": "none"}
    with Generator(folder, device) as generator:
        result = generator.chat(HI, **options)
        assert generator.generate(generator.encode(HI, **options), **options) == result
        assert generator.generate([{"messages": HI, **options}]) == [result]
        deltas = [delta for chunk in generator.stream(HI, **options) for delta in chunk.tool_calls]
    (call,) = result.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("launch_all", {})
    assert (result.text, result.finish_reason) == ("", "tool_calls")
    assert "".join(delta.arguments for delta in deltas) == call.arguments
    assert "response_template is not used" in caplog.text
