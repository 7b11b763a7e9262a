"""The attention kernels on a KV cache in int8 or FP8, against their reference."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.attention_steps import CONFIGS, DECODING_BATCH, DRAFTS, EDGES, LONG, Step
from tests.kernels.runners import LARGE_GPU, SMALL_GPU
from trtgen.errors import ArgumentError
from trtgen.graph.builder import DTYPES
from trtgen.kernels.attention.cache_dtypes import CACHE_DTYPES, SCALE_BYTES
from trtgen.kernels.attention.planner import PagedAttention
from trtgen.kernels.attention.reference import attend, store_kv

pytest.importorskip("triton", reason="Triton has no build for this platform")

# The largest distance between two neighbouring codes, relative to the largest code.
CODE_STEP = {"int8": 1 / 127, "fp8": 32 / 448}


class QuantizedStep(Step):
    """Unused cache entries have NaN as their scales."""

    @np.errstate(invalid="ignore")
    def __init__(self, name, dtype, sizes, kv_cache_dtype):
        super().__init__(CONFIGS[name], dtype, sizes)
        self.layer = self.layer._replace(kv_cache_dtype=kv_cache_dtype)
        self.format = CACHE_DTYPES[kv_cache_dtype]
        self.cache = self.format.quantize(self.cache)

    def cache_arrays(self):
        by_block = self.cache.swapaxes(1, 2)
        keys, values = np.ascontiguousarray(by_block[..., :-SCALE_BYTES]).view(self.format.codes)
        scales = np.ascontiguousarray(np.concatenate(by_block[..., -SCALE_BYTES:], axis=-1))
        return {
            "layers.0.keys": keys,
            "layers.0.values": values,
            "layers.0.kv_scales": scales.view(np.int32),
        }

    def stored_cache(self, results):
        """Return the kernels' cache in the reference's layout."""
        codes = np.stack([results["layers.0.keys"], results["layers.0.values"]]).view(np.uint8)
        scales = np.stack(np.split(results["layers.0.kv_scales"].view(np.uint8), 2, axis=-1))
        return np.ascontiguousarray(np.concatenate([codes, scales], axis=-1).swapaxes(1, 2))


@np.errstate(invalid="ignore")
def check(runner, step, mode):
    """Compare the cache with the reference's, and the output with attention to that very cache.

    The kernels round a key to their dtype after RoPE, so some of its codes may be off by one.
    So may the rare code whose exact value is a tie, because a GPU divides approximately.
    """
    layer = step.layer
    planner = PagedAttention(layer.config, step.dtype, runner.target, layer.kv_cache_dtype)
    launches = planner.launches(layer, step.num_tokens, len(step.spans), mode)
    results = step.run(runner, planner, launches, mode)
    stored = step.stored_cache(results)
    qkv = step.qkv.astype(np.float32)
    if not layer.config.shares_kv:
        store_kv(layer, step.spans, qkv[:, layer.config.heads :], step.cos_sin, step.cache)
    actual = step.format.dequantize(stored)
    expected = step.format.dequantize(step.cache)
    finite = np.isfinite(expected).all(axis=-1)
    assert (np.isfinite(actual).all(axis=-1) == finite).all()
    assert np.mean(actual[1][finite[1]] != expected[1][finite[1]]) < 1e-3  # Values have no RoPE.
    errors = np.abs(actual - expected)[finite] / np.abs(expected[finite]).max(axis=1, keepdims=True)
    assert errors.max() <= CODE_STEP[layer.kv_cache_dtype] + 2**-6  # The scale may be off too.

    only_reads = layer._replace(config=replace(layer.config, shares_kv=True))
    sinks = step.sinks.astype(np.float32) if layer.config.sinks else None
    out = attend(only_reads, step.spans, qkv, step.cos_sin, stored, sinks)
    step.assert_close(results["attended"], out)
    return np.isfinite(out).all(axis=(1, 2))


@pytest.fixture
def interpreter(in_interpreter, monkeypatch):
    monkeypatch.setattr(in_interpreter, "target", LARGE_GPU._replace(multiprocessors=4))
    return in_interpreter


@pytest.mark.parametrize("kv_cache_dtype", CACHE_DTYPES)
def test_rounding_follows_each_heads_magnitude(kv_cache_dtype):
    heads = np.random.default_rng(0).uniform(-1, 1, (5, 64)).astype(np.float32)
    heads /= np.abs(heads).max(axis=1, keepdims=True)
    largest = np.array([[0], [1e-20], [1], [65504], [3e38]], np.float32)
    cache_dtype = CACHE_DTYPES[kv_cache_dtype]
    with np.errstate(invalid="ignore"):
        rounded = cache_dtype.dequantize(cache_dtype.quantize(heads * largest))
    assert (np.abs(rounded - heads * largest) <= largest * CODE_STEP[kv_cache_dtype]).all()
    assert (np.abs(rounded) <= largest).all()


@pytest.mark.parametrize(("mode", "sizes"), [("mixed", EDGES[:-1]), ("verify", DRAFTS)])
@pytest.mark.parametrize(
    ("name", "dtype", "kv_cache_dtype"),
    [
        ("odd-size", "float16", "int8"),
        ("sliding", "float32", "int8"),
        # The interpreter rounds to FP8 wrongly, so it only gets a layer that stores nothing.
        ("shared", "float16", "fp8"),
    ],
)
def test_in_the_interpreter(name, dtype, kv_cache_dtype, mode, sizes, interpreter):
    assert check(interpreter, QuantizedStep(name, dtype, sizes, kv_cache_dtype), mode).all()


@pytest.mark.parametrize("mode", ["mixed", "verify"])
def test_an_overflow_reaches_only_later_tokens(mode, interpreter):
    step = QuantizedStep("sliding", "float16", [(10, 4), (20, 3), (4, 1)], "int8")
    step.qkv[2, -1, 5] = np.inf  # This is in a value.
    step.qkv[5, -2, 5] = np.inf  # This is in a key.
    assert check(interpreter, step, mode).tolist() == [1, 1, 0, 0, 1, 0, 0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache_dtype", CACHE_DTYPES)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", "float16"), ("gemma2", "bfloat16"), ("gpt2", "float32"), ("odd-size", "float16")],
)
def test_on_the_gpu(name, dtype, kv_cache_dtype, on_gpu):
    if on_gpu.target.capability < CACHE_DTYPES[kv_cache_dtype].min_capability:
        pytest.skip("This GPU has no FP8 instructions.")
    mixed = [("mixed", EDGES + LONG), ("mixed", [(30, 1500)])]
    verify = [("verify", [(3000, 16)]), ("verify", DRAFTS * 4)]
    for mode, sizes in *mixed, *verify, ("decode", DECODING_BATCH * 2):
        assert check(on_gpu, QuantizedStep(name, dtype, sizes, kv_cache_dtype), mode).all()


def test_fp8_is_refused_by_name_on_a_gpu_without_it():
    with pytest.raises(ArgumentError, match=r'A small GPU has no .*"fp8"\. Use "int8"'):
        PagedAttention(CONFIGS["llama"], DTYPES["float16"], SMALL_GPU, "fp8")
