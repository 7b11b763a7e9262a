"""The paged attention kernels against their reference, in Triton's interpreter and on the GPU."""

from array import array

import numpy as np
import pytest

from tests.kernels.attention_steps import (
    CONFIGS,
    DECODING_BATCH,
    DRAFTS,
    EDGES,
    LONG,
    TINY_CONFIGS,
    Step,
)
from tests.kernels.configs import config_of
from tests.kernels.runners import LARGE_GPU, SMALL_GPU
from trtgen.engine import compiler
from trtgen.graph.builder import DTYPES
from trtgen.kernels.attention.planner import PagedAttention
from trtgen.kernels.attention.reference import attend, store_kv
from trtgen.kernels.attention.tilings import TILE_WORDS
from trtgen.kernels.layers import layers_of
from trtgen.kernels.span import Span

pytest.importorskip("triton", reason="Triton has no build for this platform")

NUM_SPLITS_WORD = 6


def check_attention(runner, step, mode="mixed", span_tokens=16, causal=True):
    """Compare the kernels with the reference, and return their buffers and the expected output."""
    layer = step.layer
    planner = PagedAttention(layer.config, step.dtype, runner.target)
    launches = planner.launches(layer, step.num_tokens, len(step.spans), mode, span_tokens, causal)
    results = step.run(runner, planner, launches, mode, span_tokens)

    sinks = step.sinks.astype(np.float32) if layer.config.sinks else None
    qkv = step.qkv.astype(np.float32)
    expected = attend(layer, step.spans, qkv, step.cos_sin, step.cache, sinks, causal)
    step.assert_close(results["attended"], expected)
    step.assert_same_cache(results)
    assert not results["arrivals"].any()  # The next launch must count from zero.
    return results, expected


def check_store(runner, step, mode):
    """Store keys and values that lie in the middle of wider rows."""
    layer = step.layer
    step.qkv = np.pad(step.qkv, [(0, 0), (3, 2), (0, 0)], constant_values=np.nan)
    first_key = 3 + layer.config.heads
    planner = PagedAttention(layer.config, step.dtype, runner.target)
    launches = planner.store_launches(
        layer,
        step.num_tokens,
        len(step.spans),
        mode,
        row_stride=step.qkv[0].size,
        key_offset=first_key * layer.config.head_dim,
    )
    results = step.run(runner, planner, launches, mode)
    kv = step.qkv[:, first_key:].astype(np.float32)
    store_kv(layer, step.spans, kv, step.cos_sin, step.cache)
    step.assert_same_cache(results)


@pytest.mark.parametrize("dtype", ["float32", "float16"])  # The interpreter has no bfloat16.
@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_a_mixed_step_in_the_interpreter(name, dtype, in_interpreter):
    _, expected = check_attention(in_interpreter, Step(CONFIGS[name], dtype, EDGES))
    assert np.isfinite(expected).all()


def test_a_decoding_batch_in_the_interpreter(in_interpreter, monkeypatch):
    monkeypatch.setattr(in_interpreter, "target", SMALL_GPU._replace(multiprocessors=16))
    check_attention(in_interpreter, Step(CONFIGS["grouped"], "float16", DECODING_BATCH), "decode")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoding_batch_on_the_gpu(name, on_gpu):
    check_attention(on_gpu, Step(CONFIGS[name], "float16", DECODING_BATCH * 2), "decode")


@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_verifying_in_the_interpreter(name, in_interpreter):
    _, expected = check_attention(in_interpreter, Step(CONFIGS[name], "float16", DRAFTS), "verify")
    assert np.isfinite(expected).all()


@pytest.mark.parametrize("name", ["grouped", "sliding"])
def test_the_tokens_of_an_image_see_each_other(name, in_interpreter):
    step = Step(CONFIGS[name], "float32", [(5, 1), (40, 110)])
    layer = step.layer
    last_keys = np.zeros(step.num_tokens, np.int32)
    last_keys[4:90] = 128  # An image has the positions from 43 to 128.
    planner = PagedAttention(layer.config, step.dtype, in_interpreter.target)
    launches = planner.launches(layer, step.num_tokens, 2, "mixed", causal=False)

    def runner(arrays, launches):
        return in_interpreter(arrays | {"last_keys": last_keys}, launches)

    results = step.run(runner, planner, launches, "mixed")
    expected = attend(layer, step.spans, step.qkv, step.cos_sin, step.cache, last_keys=last_keys)
    step.assert_close(results["attended"], expected)
    causal = attend(layer, step.spans, step.qkv, step.cos_sin, step.cache)
    assert np.flatnonzero(abs(expected - causal).max(axis=(1, 2)) > 1e-4).tolist() == [
        *range(4, 89)
    ]


@pytest.mark.parametrize("name", ["sinks-and-gate", "sliding", "shared"])
def test_a_span_can_see_itself_both_ways(name, in_interpreter, monkeypatch):
    monkeypatch.setattr(in_interpreter, "target", SMALL_GPU._replace(multiprocessors=16))
    step = Step(CONFIGS[name], "float32", [(190, 7)])
    _, both_ways = check_attention(in_interpreter, step, "verify", span_tokens=8, causal=False)
    sinks = step.sinks if step.layer.config.sinks else None
    causal = attend(step.layer, step.spans, step.qkv, step.cos_sin, step.cache, sinks)
    assert np.isclose(both_ways, causal, atol=1e-5).all(axis=(1, 2)).tolist() == [0] * 6 + [1]


@pytest.mark.parametrize(
    ("mode", "sizes"), [("decode", EDGES[:5]), ("verify", DRAFTS), ("mixed", EDGES)]
)
def test_storing_without_attending(mode, sizes, in_interpreter):
    check_store(in_interpreter, Step(CONFIGS["grouped"], "float16", sizes), mode)


@pytest.mark.parametrize("config", [CONFIGS["sliding"], config_of(2, 1, 16)])
def test_long_sequences_are_split_and_merged(config, in_interpreter):
    results, _ = check_attention(in_interpreter, Step(config, "float32", [(2600, 1), (2100, 3)]))
    assert results["decode-2-16"][NUM_SPLITS_WORD] > 1
    assert results["prefill-2-16"][NUM_SPLITS_WORD] > 1


@pytest.mark.parametrize("length", [40, 800])
def test_a_large_bucket_takes_small_and_large_tiles(length, in_interpreter):
    step = Step(config_of(4, 1, 64), "float16", [(30, length)])
    planner = PagedAttention(step.layer.config, step.dtype, LARGE_GPU._replace(multiprocessors=4))
    assert planner.tilings.prefill(40).block_m < planner.tilings.prefill(800).block_m
    step.num_tokens = 800
    results = step.run(
        in_interpreter, planner, planner.launches(step.layer, 800, 1, "mixed"), "mixed"
    )
    expected = attend(step.layer, step.spans, step.qkv.astype(np.float32), None, step.cache)
    step.assert_close(results["attended"][:length], expected)


@pytest.mark.parametrize("mode", ["mixed", "verify"])
def test_an_overflow_reaches_only_later_tokens(mode, in_interpreter):
    step = Step(CONFIGS["sliding"], "float16", [(10, 6), (4, 1)])
    step.qkv[3, -1, 5] = np.inf
    _, expected = check_attention(in_interpreter, step, mode)
    assert np.isfinite(expected).all(axis=(1, 2)).tolist() == [1, 1, 1, 0, 0, 0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_mixed_step_on_the_gpu(name, dtype, on_gpu):
    for sizes in EDGES + LONG, [*EDGES, (9000, 40), (30, 1500)]:  # The second has large tiles.
        _, expected = check_attention(on_gpu, Step(CONFIGS[name], dtype, sizes))
        assert np.isfinite(expected).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float16") for name in CONFIGS), ("llama", "bfloat16"), ("gpt2", "float32")],
)
def test_verifying_on_the_gpu(name, dtype, on_gpu):
    for sizes in [(3000, 16)], DRAFTS * 4 + [(5000, 16)]:
        _, expected = check_attention(on_gpu, Step(CONFIGS[name], dtype, sizes), "verify")
        assert np.isfinite(expected).all()


@pytest.mark.gpu
def test_the_kernels_for_draft_heads_on_the_gpu(on_gpu):
    config = CONFIGS["llama"]
    check_attention(on_gpu, Step(config, "bfloat16", DRAFTS), "verify", causal=False)
    check_store(on_gpu, Step(config, "float16", DRAFTS), "verify")
    check_store(on_gpu, Step(config, "float16", EDGES + LONG), "mixed")


@pytest.mark.parametrize(
    ("capability", "name", "dtype", "mode"),
    [
        (80, "llama", "float16", "mixed"),
        (86, "gemma2", "bfloat16", "mixed"),
        (120, "starcoder", "float32", "mixed"),
        (86, "gpt2", "float16", "verify"),
    ],
)
def test_the_kernels_compile_without_a_gpu_or_torch(capability, name, dtype, mode):
    target = SMALL_GPU._replace(capability=capability)
    (layer,) = layers_of(CONFIGS[name])
    launches = PagedAttention(layer.config, DTYPES[dtype], target).launches(layer, 8, 8, mode)
    binaries = compiler.build_all([launch.kernel for launch in launches], target, children=1)
    assert all(code.startswith(b"\x7fELF") for code, _ in binaries)


@pytest.mark.parametrize("kv_cache_dtype", [None, "fp8"])
@pytest.mark.parametrize("mode", ["mixed", "verify"])
def test_the_grids_and_the_scratch_memory_hold_any_batch(mode, kv_cache_dtype):
    random = np.random.default_rng(0)
    (layer,) = layers_of(CONFIGS["qwen2"], kv_cache_dtype)
    planner = PagedAttention(layer.config, DTYPES["float16"], LARGE_GPU, kv_cache_dtype)
    for _ in range(300):
        lengths = [1] * random.choice([1, 2, 8, 9, 200])
        if mode == "mixed":
            lengths += random.integers(2, 60, random.integers(1, 33)).tolist()
        else:
            lengths = random.integers(1, 17, len(lengths)).tolist()
        starts = (random.pareto(1, len(lengths)) * random.integers(1, 2000)).clip(max=10**5)
        spans = [Span([0] * n, int(at), array("i")) for n, at in zip(lengths, starts, strict=True)]
        bucket = (
            sum(lengths) + int(random.choice([0, 8, 1200])),
            len(spans) + int(random.integers(8)),
        )
        work_lists = planner.plan(spans, mode, 0)
        for launch in planner.launches(layer, *bucket, mode):
            name = launch.arguments["tiles"]
            programs_per_entry = layer.config.kv_heads * launch.arguments["num_row_groups"]
            num_entries = launch.grid // programs_per_entry
            words = work_lists[name]
            assert len(words) <= num_entries * TILE_WORDS <= planner.input_sizes(*bucket)[name]
            num_partials = sum(splits > 1 for splits in words[NUM_SPLITS_WORD::TILE_WORDS])
            assert num_partials * programs_per_entry * 4 <= launch.scratch["arrivals"]
