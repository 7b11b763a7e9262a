"""The Triton kernels against their reference, in the interpreter and on the GPU."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.runners import SMALL_GPU
from trtgen.engine import compiler
from trtgen.graph.builder import DTYPES
from trtgen.kernels.attention.reference import attend
from trtgen.kernels.attention.tiles import TILE_WORDS, PagedAttention
from trtgen.kernels.layers import layers_of, rope_tables
from trtgen.kernels.span import BLOCK_SIZE, Span, blocks_for
from trtgen.models.config import ModelConfig, Rope

pytest.importorskip("triton", reason="Triton has no build for this platform")

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def spec_of(heads, kv_heads, dim, rotary=0, window=None, cap=None, threshold=None, **fields):
    frequencies = (500.0 ** -np.linspace(0, 1, rotary // 2)).tolist()
    rope = Rope(frequencies, 1.1, threshold, threshold and [f / 3 for f in frequencies])
    return ModelConfig(
        **dict.fromkeys(("vocabulary", "layers", "hidden", "intermediate"), 1),
        **{"max_positions": 2**17, "tied": True, "norm": "rms", "norm_epsilon": 1e-5},
        **{"heads": heads, "kv_heads": kv_heads, "head_dim": dim, "activation": "relu"},
        attention_scales=[dim**-0.5],
        attention_cap=cap,
        rope=rope if rotary else None,
        sliding_window=window,
        sliding_layers=[0] if window else [],
        **fields,
    )


SPECS = {
    "multi-head": spec_of(2, 2, 16),
    "grouped": spec_of(6, 2, 32, rotary=32, threshold=100),
    "multi-query": spec_of(20, 1, 8, rotary=8),
    "odd-size": spec_of(2, 1, 24, rotary=18, cap=2.0),
    "sliding": spec_of(2, 1, 16, rotary=16, window=70),
    "sinks-and-gate": spec_of(4, 2, 16, rotary=16, sinks=True, output_gate=True),
    "shared": replace(
        spec_of(4, 2, 16, rotary=16, window=70),
        **{"layers": 2, "attention_scales": [0.3] * 2, "sliding_layers": [0, 1]},
        by_layer={"shares_kv": [False, True]},
    ),
}
REAL_SPECS = {
    "gpt2": spec_of(12, 12, 64),
    "llama": spec_of(32, 8, 128, rotary=128),
    "qwen2": spec_of(28, 4, 128, rotary=128),
    "phi3": spec_of(32, 32, 96, rotary=96, window=2047),
    "gemma2": spec_of(8, 4, 256, rotary=256, window=1024, cap=50.0),
    "gemma4": spec_of(8, 1, 512, rotary=512),
    "starcoder": spec_of(48, 1, 128),
}
# Each span as its first position and its number of tokens.
EDGES = [(0, 1), (63, 1), (64, 1), (65, 1), (700, 1), (0, 2), (0, 65), (62, 3), (1100, 5)]
LONG = [(9000, 1), (127, 1), (128, 1), (0, 300), (5000, 16), (2990, 130)]


def compare(run, config, dtype, sizes, spoil=lambda qkv: None):
    """Blocks lie in a random order, and every place that holds no position is NaN."""
    random, dtype, layer = np.random.default_rng(0), DTYPES[dtype], layers_of(config)[-1]
    config = layer.config
    context, tokens = max(map(sum, sizes)), sum(count for _, count in sizes)
    blocks = iter(random.permutation(total := sum(blocks_for(sum(s)) for s in sizes) + 2).tolist())
    cache = np.full((2, config.kv_heads, total, BLOCK_SIZE, config.head_dim), np.nan, np.float32)
    spans = []
    for start, count in sizes:
        table = array("i", (next(blocks) for _ in range(blocks_for(start + count))))
        spans.append(
            Span([0] * count, start, table, long_rope=start + count > config.longrope_threshold)
        )
        stored = start + count * config.shares_kv
        block, offset = np.divmod(np.arange(stored), BLOCK_SIZE)
        known = random.standard_normal((2, config.kv_heads, stored, config.head_dim), np.float32)
        cache[:, :, np.take(table, block), offset] = known.astype(dtype)
    size = tokens, config.qkv_width // config.head_dim, config.head_dim
    spoil(qkv := random.standard_normal(size, np.float32).astype(dtype))

    attention, sinks = (
        PagedAttention(config, dtype, run.target),
        np.arange(config.heads).astype(dtype),
    )
    angles = rope_tables(config, context).get("rope")
    arrays = {"qkv": qkv, "layer.sinks.weight": sinks} | ({"rope": angles} if config.rope else {})
    arrays["attended"] = np.full(qkv[:, : config.heads].shape, np.nan, dtype)
    planes = "layers.0.keys", "layers.0.values"
    arrays |= dict(zip(planes, np.ascontiguousarray(cache.swapaxes(1, 2), dtype), strict=True))
    tables = np.concatenate([span.block_table for span in spans], dtype="i4")
    arrays["hybrid_tables" if layer.recent else "tables"] = tables
    work = attention.work(spans, context)
    for name, most in attention.sections(tokens, len(spans)).items():
        arrays[name] = np.pad(np.array(work[name], "i4"), (0, most - len(work[name])))
    results = run(arrays, attention.launches(layer, tokens, len(spans), mixed=True))

    rows = [s.start + n + context * s.long_rope for s in spans for n in range(len(s.tokens))]
    own = sinks.astype("f4") if config.sinks else None
    expected = attend(layer, spans, qkv.astype("f4"), config.rope and angles[rows], cache, own)
    stored = np.stack([results[name] for name in planes]).swapaxes(1, 2)
    for ours, theirs in (results["attended"], expected), (stored, cache):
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
    assert all(words[6] > 1 for words in work.values())  # the number of parts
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
    (layer,) = layers_of(config := REAL_SPECS[name])
    launches = PagedAttention(config, DTYPES[dtype], target).launches(layer, 8, 8, mixed=True)
    binaries = compiler.build_all([launch.kernel for launch in launches], target, children=1)
    assert all(code.startswith(b"\x7fELF") for code, _ in binaries)


def test_the_grids_and_the_scratch_memory_hold_any_batch():
    random, config = np.random.default_rng(0), REAL_SPECS["qwen2"]
    attention = PagedAttention(config, DTYPES["float16"], SMALL_GPU._replace(multiprocessors=132))
    for _ in range(300):
        counts = [1] * random.choice([1, 8, 9, 200]) + random.integers(
            2, 60, random.integers(1, 33)
        ).tolist()
        starts = (random.pareto(1, len(counts)) * random.integers(1, 2000)).clip(max=10**5)
        spans = [Span([0] * n, int(at), array("i")) for n, at in zip(counts, starts, strict=True)]
        most = attention.sections(sum(counts), len(spans)).values()
        tilings = attention.decode, attention.prefill
        for words, size, tiling in zip(
            attention.work(spans, 0).values(), most, tilings, strict=True
        ):
            assert len(words) <= size
            assert sum(parts > 1 for parts in words[6::TILE_WORDS]) <= 4 * tiling.parts
