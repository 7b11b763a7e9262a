"""Real weights, as an FP16 engine and as Optimum's export.

Each expected token leads by 1.5 logits or more in transformers' FP32.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoints import (
    ABC,
    ABC_NEXT,
    DISTILGPT2,
    HI,
    HI_NEXT,
    NUM,
    NUM_NEXT,
    gpt2_for,
    logits_of,
    real,
)
from trtgen import Generator, TrtgenError
from trtgen.engine.manifest import Manifest
from trtgen.executor.checks import relative_error

ABC_IDS = [32, 347, 327, 360]


def texts(results):
    return [result.text for result in results]


def test_generate(gpt2):
    result = gpt2.generate(ABC, max_new_tokens=6)
    assert (str(result), result.finish_reason, result.prompt_tokens) == (ABC_NEXT, "length", 4)
    assert result.token_ids == [412, 376, 402, 367, 314, 449]
    assert result.timings.time_to_first_token > 0
    assert len(result.timings.gaps) == len(result.timings.device_gaps) == 5
    assert min(result.timings.device_gaps) > 0


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_token_ids(gpt2, kind):
    assert gpt2.generate(kind(ABC_IDS), max_new_tokens=2).text == " E F"
    assert texts(gpt2.generate(kind([ABC_IDS] * 2), max_new_tokens=2)) == [" E F"] * 2


def test_batches(gpt2):
    assert texts(gpt2.generate([ABC] * 4, max_new_tokens=6)) == [ABC_NEXT] * 4
    prompts = [ABC, NUM, "Hi<|endoftext|>" + ABC, NUM, ABC]
    expected = [ABC_NEXT, NUM_NEXT, " E F G H", NUM_NEXT, ABC_NEXT]
    for text, start in zip(texts(gpt2.generate(prompts, max_new_tokens=8)), expected, strict=True):
        assert text.startswith(start)
    assert gpt2.generate([]) == []


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "F G"}, " E ", "stop"),
        ({"stop": ["nothing", "G X"], "max_new_tokens": 3}, " E F G", "length"),
        ({"stop": "G", "max_new_tokens": 3}, " E F ", "stop"),
        ({"stop_token_ids": [402]}, " E F", "stop"),
        ({"logit_bias": {50256: 100}, "ignore_eos": True, "stop": "<|endoftext|>"}, "", "stop"),
        ({"max_new_tokens": 1}, " E", "length"),
        ({"logit_bias": {50256: 100}}, "", "stop"),
        ({"logit_bias": {50256: 100}, "ignore_eos": True, "max_new_tokens": 2}, "", "length"),
    ],
)
def test_endings(gpt2, options, text, reason):
    result, chunks = gpt2.generate(ABC, **options), list(gpt2.stream(ABC, **options))
    assert (result.text, result.finish_reason) == ("".join(texts(chunks)), reason) == (text, reason)
    assert [chunk.token_id for chunk in chunks] == result.token_ids
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]


def test_no_new_tokens(gpt2):
    result = gpt2.generate(ABC, max_new_tokens=0)
    assert (result.text, result.token_ids, result.finish_reason) == ("", [], "length")
    assert list(gpt2.stream(ABC, max_new_tokens=0)) == []


def test_streamed_text_is_whole(gpt2):
    assert texts(gpt2.stream("\U0001f600" * 6, max_new_tokens=6)) == ["", "\U0001f600"] * 3
    assert "".join(texts(gpt2.stream("a , b , c , d", max_new_tokens=6))) == " , e , f , g"


def test_an_empty_prompt_starts_from_the_start_token(gpt2):
    assert gpt2.generate("", max_new_tokens=2) == gpt2.generate([50256], max_new_tokens=2)


def test_context_limit(gpt2):
    result = gpt2.generate(" a" * 1023, max_new_tokens=5)
    assert (result.text, result.finish_reason) == (" a", "length")
    with pytest.raises(ValueError, match=r"1025 tokens.* 1024"):
        gpt2.generate(" a" * 1025)
    with pytest.raises(ValueError, match="10000000 characters"):
        gpt2.generate("a" * 10_000_000)


def test_threads(gpt2):
    prompts = [(ABC, 6), (NUM, 8)] * 8
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda p: gpt2.generate(p[0], max_new_tokens=p[1]), prompts)
    assert texts(results) == [ABC_NEXT, NUM_NEXT] * 8


def test_text_that_cannot_be_used(gpt2):
    with pytest.raises(TrtgenError, match="no chat template"):
        gpt2.chat(HI)
    with pytest.raises(ValueError, match="not valid Unicode"):
        gpt2.generate("\ud800")


def assert_logits_match(generator, checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokens = list(range(1000, 1070))
    logits = generator.logits(tokens)
    assert logits.dtype == np.float32
    assert max(map(relative_error, logits, logits_of(model, tokens))) < 0.01


def test_logits(gpt2, gpt2_kind, device):
    assert_logits_match(gpt2, real(gpt2_for(device) if gpt2_kind == "folder" else DISTILGPT2))


def test_runs_repeat_to_the_bit(gpt2):
    prompts = [list(range(1000, 1000 + length)) for length in (5, 100, 300)]
    for batch in (prompts[:1], prompts):
        options = {"max_new_tokens": 4, "temperature": 1, "seed": 0, "logprobs": 2}
        first, *others = (gpt2.generate(batch, **options) for _ in range(3))
        assert others == [first, first]


def test_chat(smollm_engine, device):
    with Generator(smollm_engine, device) as smollm:
        result = smollm.chat(HI)
        assert (result.text, result.finish_reason, result.prompt_tokens) == (HI_NEXT, "stop", 31)
        assert "".join(texts(smollm.stream(HI, max_new_tokens=2))) == "Hello!"
        assert texts(smollm.generate([HI, HI], max_new_tokens=2)) == ["Hello!"] * 2
        with pytest.raises(ValueError, match="role and a content"):
            smollm.chat([{"role": "user"}])
        assert_logits_match(smollm, Manifest.read(smollm_engine).source)


def test_gpt2_names_its_tensors_without_a_prefix(real_engine):
    with Generator(real_engine("openai-community/gpt2"), "cpu") as generator:
        assert generator.generate(ABC, max_new_tokens=6).text == ABC_NEXT
