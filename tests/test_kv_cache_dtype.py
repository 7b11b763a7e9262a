"""Whole models with a KV cache in int8 or FP8."""

from functools import cache

import numpy as np
import pytest

from tests.checkpoints import logits_of, random_tokens, save, tiny_model
from tests.kernels.configs import config_of
from tests.loaders import running_ahead
from trtgen import Generator, build
from trtgen.engine.folder import Engine
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.executor import checks
from trtgen.kernels.attention.cache_dtypes import CACHE_DTYPES
from trtgen.kernels.layers import layers_of
from trtgen.step.layer_cache import cache_for


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def model_and_engine(family):
        model = tiny_model(family)
        folder = tmp_path_factory.mktemp(family)
        limits = {"dtype": "float32", "max_context": 128, "max_batch": 1}
        return model, build(save(model, folder / "model"), folder / "engine", **limits)

    return cache(model_and_engine)


def gpu_capability():
    from cuda.core import Device

    return int(Device(0).arch)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_block_takes_little_more_than_half_the_memory(head_dim):
    config = config_of(32, 8, head_dim)
    plain, quantized = (cache_for(layers_of(config, dtype)[0]) for dtype in (None, "int8"))
    assert plain.block_bytes(2) / quantized.block_bytes(2) > 1.93
    num_heads = 5 * 8 * 64
    size = 5 * quantized.block_bytes(2)
    starts = {"keys": 0, "values": num_heads * head_dim, "kv_scales": size - 4 * num_heads}
    assert quantized.offsets(size) == starts


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype", "tolerance"),
    [
        ("llama", "int8", 0.03),
        ("llama", "fp8", 0.15),
        ("gemma4_text", "int8", 0.03),  # It has sliding windows, and layers that share a cache.
        ("qwen3_5_text", "int8", 0.03),
    ],
)
def test_logits_are_rounded_but_close(family, kv_cache_dtype, tolerance, built, device):
    if device != "cpu" and gpu_capability() < CACHE_DTYPES[kv_cache_dtype].min_capability:
        pytest.skip("This GPU has no FP8 instructions.")
    model, engine = built(family)
    prompt = random_tokens(120)
    with Generator(engine, device, kv_cache_dtype=kv_cache_dtype) as generator:
        error = checks.relative_error(generator.logits(prompt), logits_of(model, prompt))
        checks.check_engine(generator._loop.executor, Engine(engine), True, kv_cache_dtype)
    assert 1e-4 < error < tolerance


def test_decoding_drafts_and_cached_prefixes_see_the_same_keys(built, device):
    _, engine = built("llama")
    settings = {"kv_cache_dtype": "int8", "speculate": engine, "num_draft_tokens": 3}
    prompt = random_tokens(70)
    with running_ahead(engine, device, **settings) as generator:
        results = [generator.generate(prompt, max_new_tokens=21, logprobs=0) for _ in range(2)]
        logits = generator.logits(prompt + results[0].token_ids)[len(prompt) - 1 : -1]
        stats = generator._loop.stats()
    assert [result.cached_tokens for result in results] == [0, 64]
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 0
    expected = logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1)
    for result in results:
        np.testing.assert_allclose(result.logprobs, expected, atol=2e-3)


def test_a_model_that_loses_too_much_is_refused_with_the_cause(built, monkeypatch):
    _, engine = built("llama")
    monkeypatch.setattr(checks, "QUANTIZED_CACHE_TOLERANCE", 1e-4)
    with (
        Generator(engine, "cpu", kv_cache_dtype="fp8") as generator,
        pytest.raises(TrtgenError, match="Load it without kv_cache_dtype"),
    ):
        checks.check_engine(generator._loop.executor, Engine(engine), True, "fp8")


def test_an_unknown_dtype_is_refused():
    with pytest.raises(ArgumentError, match=r"kv_cache_dtype must be .* not 'fp8_e5m2'"):
        Generator("gpt2", kv_cache_dtype="fp8_e5m2")
