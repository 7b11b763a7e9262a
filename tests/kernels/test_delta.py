"""The delta rule's kernels against their reference, in the interpreter and on the GPU."""

from array import array

import numpy as np
import pytest

from tests.kernels.configs import config_of
from tests.kernels.runners import SMALL_GPU
from trtgen.engine import compiler
from trtgen.graph.builder import DTYPES
from trtgen.kernels.delta.planner import GatedDeltaRule
from trtgen.kernels.delta.reference import advance
from trtgen.kernels.layers import layers_of
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, Span, blocks_for
from trtgen.models.config import Delta

TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 3e-2}  # of the largest value
TINY = Delta(key_heads=1, value_heads=1, key_dim=4, value_dim=2, taps=2)
ODD = Delta(key_heads=1, value_heads=2, key_dim=24, value_dim=35, taps=3)
QWEN = Delta(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
# Each span as its first position and its number of tokens.
EDGES = [(0, 1), (1, 1), (63, 1), (0, 2), (64, 1), (64, 1), (63, 2), (64, 64), (61, 140), (70, 2)]


def layer_of(delta):
    return layers_of(config_of(1, 1, 16, recurrent=True, delta=delta))[0]


def batch(delta, dtype, sizes):
    """All that holds no state is NaN. Spans from 64 share a snapshot, and block 2 is never kept."""
    random, tokens = np.random.default_rng(0), sum(count for _, count in sizes)
    shared, *free = random.permutation(sum(blocks_for(n) + 2 for _, n in sizes) + 1).tolist()
    states, spans = np.full((len(free) + 1, delta.state_items), np.nan, np.float32), []
    for start, count in sizes:
        first, last = max(start - 1, 0) // BLOCK_SIZE, (start + count - 1) // BLOCK_SIZE
        table = array("i", [-1] * first + [free.pop() for _ in range(first, last + 1)])
        if start == BLOCK_SIZE:
            table[0] = shared
        if first < 2 < last:
            table[2] = -1
        if start:
            states[table[first]] = random.standard_normal(delta.state_items, np.float32)
            states[table[first], -delta.taps * delta.channels :].reshape(delta.taps, -1)[start:] = 0
        spans.append(Span([0] * count, start, array("i"), hybrid_table=table))
    qkv = np.full((tokens + 3, layer_of(delta).config.qkv_width), np.nan, dtype)
    qkv[:tokens, : delta.channels] = random.standard_normal((tokens, delta.channels))
    gates = np.full((tokens + 3, 2, delta.value_heads), np.nan, np.float32)
    gates[:tokens, 0] = random.random((tokens, delta.value_heads))
    gates[:tokens, 1] = -np.exp(random.normal(-5, 2.5, (tokens, delta.value_heads)))
    weights = random.normal(0, 0.5, (delta.taps, delta.channels)).astype(dtype)
    return spans, qkv, gates, weights, states


def compare(run, delta, dtype, sizes, change=lambda qkv, gates: None):
    """Returns which tokens have finite results. The others must not be finite in the reference."""
    spans, qkv, gates, weights, states = batch(delta, dtype := DTYPES[dtype], sizes)
    change(qkv, gates)
    layer, tokens = layer_of(delta), sum(count for _, count in sizes)
    rule = GatedDeltaRule(layer.config, dtype, run.target)
    arrays = {"qkv": qkv, "gates": gates, "layer.convolution.weight": weights}
    arrays["layer.states"] = states.copy()
    arrays["attended"] = np.full((len(qkv), delta.value_heads, delta.value_dim), np.nan, "f4")
    work = rule.plan(spans, "mixed", 0) if spans else {}
    for name, most in rule.input_sizes(len(qkv), len(spans)).items():
        words = work.get(name, [])
        arrays[name] = np.pad(np.array(words, "i4"), (0, most - len(words)))
    results = run(arrays, rule.launches(layer, len(qkv), len(spans), "mixed"))

    expected = advance(delta, spans, qkv.astype("f4"), gates, weights.astype("f4"), states)
    expected[tokens:] = np.nan
    for ours, theirs in (results["layer.states"], states), (results["attended"], expected):
        ours, theirs = (x.reshape(len(x), -1) for x in (ours, theirs))
        finite = np.isfinite(theirs).all(axis=1)
        assert np.isfinite(ours).all(axis=1).tolist() == finite.tolist()
        assert np.isnan(ours[np.isnan(theirs).all(axis=1)]).all()
        most = TOLERANCE[dtype.name] * np.abs(theirs[finite]).max(initial=0)
        assert np.abs(ours[finite] - theirs[finite]).max(initial=0) <= most
    return finite[:tokens]


def repeat_a_token(qkv, gates):
    qkv[:], gates[:, 0], gates[:, 1] = qkv[0], 0.999, 0


def test_the_reference_follows_the_rule_token_by_token():
    spans, qkv, gates, weights, states = batch(ODD, np.float32, [(0, 70), (70, 1), (71, 70)])
    table = array("i", range(3))
    spans = [Span(span.tokens, span.start, table) for span in spans]
    results = advance(ODD, spans, qkv, gates, weights, states)
    inputs = np.pad(qkv[:, : ODD.channels].astype(float), [(ODD.taps - 1, 0), (0, 0)])
    matrices = np.zeros((ODD.value_heads, ODD.value_dim, ODD.key_dim))
    for n in range(141):
        x = (inputs[n : n + ODD.taps] * weights).sum(axis=0)
        q, k, v = np.split(x / (1 + np.exp(-x)), [ODD.key_dim, 2 * ODD.key_dim])
        q, k = (x / np.sqrt(x @ x + 1e-6) for x in (q, k))
        matrices *= np.exp(gates[n, 1, :, None, None])
        matrices += (gates[n, 0, :, None] * (v.reshape(2, -1) - matrices @ k))[:, :, None] * k
        np.testing.assert_allclose(results[n], matrices @ q / ODD.key_dim**0.5, atol=2e-6)


@pytest.mark.parametrize(("delta", "dtype"), [(TINY, "float32"), (ODD, "float16")])
def test_in_the_interpreter(delta, dtype, in_interpreter):
    assert compare(in_interpreter, delta, dtype, EDGES).all()


def test_an_empty_message_changes_nothing(in_interpreter):
    assert not len(compare(in_interpreter, TINY, "float16", []))


def test_a_repeated_token(in_interpreter):
    delta = Delta(key_heads=2, value_heads=4, key_dim=16, value_dim=4, taps=1)
    assert compare(in_interpreter, delta, "float16", [(0, 128)], repeat_a_token).all()


def test_an_overflow_reaches_only_later_tokens(in_interpreter):
    def spoil(qkv, gates):
        qkv[1, TINY.key_dim] = qkv[4, TINY.channels - 1] = np.inf
        gates[7, 0] = gates[10, 1] = np.nan
        gates[13, 1] = -np.inf  # which only forgets

    finite = compare(in_interpreter, TINY, "float16", [(10, 3)] * 5 + [(4, 1)], spoil)
    assert finite.tolist() == [1, 0, 0] * 4 + [1] * 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("delta", "dtype"), [*((QWEN, dtype) for dtype in DTYPES), (TINY, "float32"), (ODD, "float16")]
)
def test_on_the_gpu(delta, dtype, on_gpu):
    def change(qkv, gates):
        repeat_a_token(qkv[:200], gates[:200])
        qkv[205, delta.channels - 1] = np.inf

    sizes = [(0, 200), (9, 10), *EDGES, (200_000, 400), *[(n, 1) for n in range(120, 140)]]
    finite = compare(on_gpu, delta, dtype, sizes, change)
    assert np.flatnonzero(~finite).tolist() == [205, 206, 207, 208, 209]


def test_the_kernels_compile_for_little_shared_memory():
    rule = GatedDeltaRule((layer := layer_of(QWEN)).config, DTYPES["bfloat16"], SMALL_GPU)
    kernels = [launch.kernel for launch in rule.launches(layer, 8, 8, "mixed")]
    assert all(code.startswith(b"\x7fELF") for code, _ in compiler.build_all(kernels, SMALL_GPU, 1))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("count", [2, 18, 66])
def test_the_sections_hold_the_most_chunks(dtype, count):
    rule, table = (
        GatedDeltaRule(layer_of(QWEN).config, DTYPES[dtype], SMALL_GPU),
        array("i", range(3)),
    )
    for spans in [Span([0] * count, 63, table)] * MAX_CHUNKS, [Span([0], 63, table)] * count:
        most = rule.input_sizes(sum(len(span.tokens) for span in spans), len(spans))
        assert all(len(words) <= most[name] for name, words in rule.plan(spans, "mixed", 0).items())
