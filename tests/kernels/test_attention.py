"""The Triton kernels against their reference, in the interpreter and on the GPU."""

import multiprocessing
import os
from array import array
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from tests.kernels.interpreter import interpret
from trtgen.engine import compiler
from trtgen.graph.builder import DTYPES
from trtgen.kernels.attention.layers import layers_of, rotary_angles
from trtgen.kernels.attention.reference import attend
from trtgen.kernels.attention.tiles import TILE_WORDS, PagedAttention
from trtgen.kernels.compile import Binary, Target
from trtgen.kernels.span import BLOCK_SIZE, Span, blocks_for
from trtgen.models.spec import Rope, Spec

pytest.importorskip("triton", reason="Triton has no build for this platform")

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
SMALL_GPU = Target("A small GPU", 86, 4, 99 * 1024)


def spec_of(heads, kv_heads, dim, rotary=0, window=None, cap=None, threshold=None):
    frequencies = (500.0 ** -np.linspace(0, 1, rotary // 2)).tolist()
    rope = Rope(frequencies, 1.1, threshold, threshold and [f / 3 for f in frequencies])
    return Spec(
        **dict.fromkeys(("vocabulary", "layers", "hidden", "intermediate"), 1),
        **{"max_positions": 2**17, "tied": True, "norm": "rms", "norm_epsilon": 1e-5},
        **{"heads": heads, "kv_heads": kv_heads, "head_dim": dim, "activation": "relu"},
        attention_scales=[dim**-0.5],
        attention_cap=cap,
        rope=rope if rotary else None,
        sliding_window=window,
        sliding_layers=[0] if window else [],
    )


SPECS = {
    "multi-head": spec_of(2, 2, 16),
    "grouped": spec_of(6, 2, 32, rotary=32, threshold=100),
    "multi-query": spec_of(20, 1, 8, rotary=8),
    "odd-size": spec_of(2, 1, 24, rotary=18, cap=2.0),
    "sliding": spec_of(2, 1, 16, rotary=16, window=70),
}
REAL_SPECS = {
    "gpt2": spec_of(12, 12, 64),
    "llama": spec_of(32, 8, 128, rotary=128),
    "qwen2": spec_of(28, 4, 128, rotary=128),
    "phi3": spec_of(32, 32, 96, rotary=96, window=2047),
    "gemma2": spec_of(8, 4, 256, rotary=256, window=1024, cap=50.0),
    "starcoder": spec_of(48, 1, 128),
}
# Each span as its first position and its number of tokens.
EDGES = [(0, 1), (63, 1), (64, 1), (65, 1), (700, 1), (0, 2), (0, 65), (62, 3), (1100, 5)]
LONG = [(9000, 1), (127, 1), (128, 1), (0, 300), (5000, 16), (2990, 130)]


@pytest.fixture(scope="module")
def in_interpreter():
    """Triton reads the variable as it is imported, so this takes a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(int).result()
        yield lambda *arguments: pool.submit(interpret, *arguments).result()


class OnGpu:
    def __init__(self, gpu):
        self.gpu, self.target = gpu, gpu.target

    def __call__(self, arrays, launches):
        from trtgen.executor.cuda.programs import Module

        gpu, kernels = self.gpu, {kernel.function: kernel for kernel, _, _ in launches}
        binaries = compiler.build_all(list(kernels.values()), gpu.target, 1)
        modules = {name: Module(gpu, Binary(*b)) for name, b in zip(kernels, binaries, strict=True)}
        at = {name: gpu.uploaded(array.view(np.uint8)) for name, array in arrays.items()}
        for kernel, grid, values in launches:
            values = {name: at.get(value, value) for name, value in values.items()}
            modules[kernel.function].launch_triton(kernel.function, grid, values)
        return {
            name: gpu.download(at[name], x.nbytes // 4).view(x.dtype).reshape(x.shape)
            for name, x in arrays.items()
        }


@pytest.fixture
def on_gpu():
    from trtgen.executor.cuda.driver import Gpu

    with closing(Gpu(0)) as gpu, gpu:
        yield OnGpu(gpu)


def compare(run, spec, dtype, sizes, spoil=lambda qkv: None):
    """Blocks lie in a random order, and every place that holds no position is NaN."""
    random, dtype, (layer,) = np.random.default_rng(0), DTYPES[dtype], layers_of(spec)
    context, tokens = max(map(sum, sizes)), sum(count for _, count in sizes)
    blocks = iter(random.permutation(total := sum(blocks_for(sum(s)) for s in sizes) + 2).tolist())
    cache = np.full((2, spec.kv_heads, total, BLOCK_SIZE, spec.head_dim), np.nan, np.float32)
    spans = []
    for start, count in sizes:
        table = array("i", (next(blocks) for _ in range(blocks_for(start + count))))
        spans.append(Span([0] * count, start, table, long=start + count > spec.stable_length))
        block, offset = np.divmod(np.arange(start), BLOCK_SIZE)
        known = random.standard_normal((2, spec.kv_heads, start, spec.head_dim), np.float32)
        cache[:, :, np.take(table, block), offset] = known.astype(dtype)
    size = tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim
    spoil(qkv := random.standard_normal(size, np.float32).astype(dtype))

    attention = PagedAttention(spec, dtype, getattr(run, "target", SMALL_GPU))
    angles = rotary_angles(spec, context).get("rope")
    arrays = {name: np.zeros(size // 4, "i4") for name, size in attention.scratch_bytes().items()}
    arrays["partials"] = np.full(arrays["partials"].shape, np.nan, np.float32)
    arrays |= {"qkv": qkv, "angles": np.zeros(1, "f4") if angles is None else angles}
    arrays |= {n: np.full(qkv[:, : spec.heads].shape, np.nan, dtype) for n in ("queries", "out")}
    arrays["keys"], arrays["values"] = np.ascontiguousarray(cache.swapaxes(1, 2), dtype)
    arrays["tables"] = np.concatenate([span.block_table for span in spans], dtype="i4")
    values = {name: name for name in arrays} | {"scale": layer.scale, "window": layer.window}
    work, most = attention.work(spans, context), attention.most_tiles(tokens, len(spans))
    for (name, words), tiles in zip(work._asdict().items(), most, strict=True):
        arrays[name] = np.pad(np.array(words, "i4"), (0, tiles * TILE_WORDS - len(words)))
    launches = [
        (attention.kernels()[kernel], grid, values | {"tiles": tiles})
        for kernel, tiles, grid in attention.launches(tokens, len(spans), mixed=True)
    ]
    results = run(arrays, launches)

    rows = [s.start + n + context * s.long for s in spans for n in range(len(s.tokens))]
    expected = attend(spec, layer, spans, qkv.astype("f4"), spec.rope and angles[rows], cache)
    stored = np.stack([results["keys"], results["values"]]).swapaxes(1, 2)
    for ours, theirs in (results["out"], expected), (stored, cache):
        np.testing.assert_allclose(ours.astype("f4"), theirs, *[TOLERANCE[dtype.name]] * 2)
    assert not results["arrivals"].any()  # so the next launch counts from zero
    return work, expected


@pytest.mark.parametrize("dtype", ["float32", "float16"])  # the interpreter has no bfloat16
@pytest.mark.parametrize("name", SPECS)
def test_in_the_interpreter(name, dtype, in_interpreter):
    _, expected = compare(in_interpreter, SPECS[name], dtype, EDGES)
    assert np.isfinite(expected).all()


def test_long_sequences_are_split_and_merged(in_interpreter):
    work, _ = compare(in_interpreter, SPECS["sliding"], "float32", [(2600, 1), (2100, 3)])
    assert all(words[6] > 1 for words in work)  # the number of parts
    compare(in_interpreter, spec_of(2, 1, 16), "float32", [(2600, 1), (2100, 3)])


def test_an_overflow_reaches_only_later_tokens(in_interpreter):
    def spoil(qkv):
        qkv[3, -1, 5] = np.inf

    _, expected = compare(in_interpreter, SPECS["sliding"], "float16", [(10, 6), (4, 1)], spoil)
    assert np.isfinite(expected).all(axis=(1, 2)).tolist() == [1, 1, 1, 0, 0, 0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SPECS | REAL_SPECS)
def test_on_the_gpu(name, dtype, on_gpu):
    _, expected = compare(on_gpu, (SPECS | REAL_SPECS)[name], dtype, EDGES + LONG)
    assert np.isfinite(expected).all()


@pytest.mark.parametrize(
    ("capability", "name", "dtype"),
    [(80, "llama", "float16"), (86, "gemma2", "bfloat16"), (120, "starcoder", "float32")],
)
def test_the_kernels_compile_without_a_gpu_or_torch(capability, name, dtype):
    target = SMALL_GPU._replace(capability=capability)
    kernels = PagedAttention(REAL_SPECS[name], DTYPES[dtype], target).kernels()
    binaries = compiler.build_all(list(kernels.values()), target, children=1)
    assert all(code.startswith(b"\x7fELF") for code, _ in binaries)


def test_the_grids_and_the_scratch_memory_hold_any_batch():
    random, spec = np.random.default_rng(0), REAL_SPECS["qwen2"]
    attention = PagedAttention(spec, DTYPES["float16"], SMALL_GPU._replace(multiprocessors=132))
    for _ in range(300):
        counts = [1] * random.choice([1, 8, 9, 200]) + random.integers(
            2, 60, random.integers(1, 33)
        ).tolist()
        starts = (random.pareto(1, len(counts)) * random.integers(1, 2000)).clip(max=10**5)
        spans = [Span([0] * n, int(at), array("i")) for n, at in zip(counts, starts, strict=True)]
        most = attention.most_tiles(sum(counts), len(spans))
        tilings = attention.decode, attention.prefill
        for words, tiles, tiling in zip(attention.work(spans, 0), most, tilings, strict=True):
            assert len(words) <= tiles * TILE_WORDS
            assert sum(parts > 1 for parts in words[6::TILE_WORDS]) <= 4 * tiling.parts
