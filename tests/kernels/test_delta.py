"""The delta rule's kernels against their reference, in Triton's interpreter and on the GPU."""

from array import array

import numpy as np
import pytest

from tests.kernels.configs import config_of
from tests.kernels.runners import SMALL_GPU, step_inputs
from trtgen.engine import compiler
from trtgen.graph.builder import DTYPES
from trtgen.kernels.delta.planner import GatedDeltaRule
from trtgen.kernels.delta.reference import State, advance
from trtgen.kernels.delta.state import MAX_PENDING, StateLayout
from trtgen.kernels.layers import layers_of
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, Span, blocks_for
from trtgen.models.config import Delta

TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 3e-2}  # Relative to the largest value.
TINY = Delta(key_heads=1, value_heads=1, key_dim=4, value_dim=2, taps=2)
ODD = Delta(key_heads=1, value_heads=2, key_dim=24, value_dim=35, taps=3)
QWEN = Delta(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
# Each span is given as its first position and its number of tokens.
EDGES = [(0, 1), (1, 1), (63, 1), (0, 2), (64, 1), (64, 1), (63, 2), (64, 64), (61, 140), (70, 2)]
DRAFTS = [(0, 8), (1, 3), (60, 8), (64, 4), (64, 1), (200, 7)]
# One sequence's steps, each as its mode, its number of tokens, and how many of them are accepted.
HISTORY = [
    ("verify", 4, 2),
    ("mixed", 40, 40),
    *[("decode", 1, 1)] * 10,
    ("verify", 8, 8),
    ("verify", 8, 1),
    ("decode", 1, 1),
    ("verify", 5, 3),
    ("mixed", 3, 3),
    ("verify", 8, 8),
    ("decode", 1, 1),
    ("mixed", 60, 60),
    ("decode", 1, 1),
]


def layer_of(delta):
    return layers_of(config_of(1, 1, 16, recurrent=True, delta=delta))[0]


def random_tokens(random, delta, dtype, num_tokens):
    """Return `qkv` and `gates`, with three more rows of NaN as padding."""
    qkv = np.full((num_tokens + 3, layer_of(delta).config.qkv_width), np.nan, dtype)
    qkv[:num_tokens, : delta.channels] = random.standard_normal((num_tokens, delta.channels))
    gates = np.full((num_tokens + 3, 2, delta.value_heads), np.nan, np.float32)
    gates[:num_tokens, 0] = random.random((num_tokens, delta.value_heads))
    gates[:num_tokens, 1] = -np.exp(random.normal(-5, 2.5, (num_tokens, delta.value_heads)))
    return qkv, gates


def fill_state(random, state, layout, position, num_pending):
    """Write only the parts that a span at `position` may read."""
    state.matrices[:] = random.standard_normal(state.matrices.shape, np.float32)
    state.base_positions[:] = position - num_pending
    keys = random.standard_normal((num_pending, *state.keys.shape[1:])) / layout.key_dim**0.5
    updates = random.standard_normal((num_pending, *state.updates.shape[1:]))
    state.defer(updates, keys, -random.random((num_pending, layout.value_heads)) / 4, position)
    if num_inputs := min(position, layout.taps - 1):
        state.store_conv_inputs(random.standard_normal((num_inputs, layout.channels)), position)


class Step:
    """Random inputs for a step. All that no span may read is NaN.

    Spans from position 64 share a snapshot, and no span keeps a state for block 2 as it passes.
    """

    def __init__(self, delta, dtype, sizes):
        random = np.random.default_rng(0)
        self.delta = delta
        self.layout = layout = StateLayout.of(delta)
        self.dtype = DTYPES[dtype]
        num_states = sum(blocks_for(length) + 2 for _, length in sizes) + 1
        snapshot, *free_states = random.permutation(num_states).tolist()
        self.states = np.full((num_states, layout.size), np.nan, np.float32)
        self.spans = []
        for index, (start, length) in enumerate(sizes):
            first = max(start - 1, 0) // BLOCK_SIZE
            last = (start + length - 1) // BLOCK_SIZE
            own_states = [free_states.pop() for _ in range(first, last + 1)]
            table = array("i", [-1] * first + own_states + [-1] * 3)
            if start == BLOCK_SIZE:
                table[0] = snapshot
            if first < 2 < last:
                table[2] = -1
            if start:
                num_pending = min(start, (MAX_PENDING - 2 * index + 4) % (MAX_PENDING + 1))
                state = State(layout, self.states[table[first]])
                fill_state(random, state, layout, start, num_pending)
            self.spans.append(Span([0] * length, start, array("i"), hybrid_table=table))
        self.num_tokens = sum(length for _, length in sizes)
        self.qkv, self.gates = random_tokens(random, delta, self.dtype, self.num_tokens)
        self.weights = random.normal(0, 0.5, (delta.taps, delta.channels)).astype(self.dtype)

    def run(self, runner, mode):
        """Return the kernels' results and states."""
        layer = layer_of(self.delta)
        planner = GatedDeltaRule(layer.config, self.dtype, runner.target)
        bucket = len(self.qkv), len(self.spans)
        shape = len(self.qkv), self.delta.value_heads, self.delta.value_dim
        arrays = step_inputs(planner, self.spans, mode, *bucket) | {
            "qkv": self.qkv,
            "gates": self.gates,
            "layer.convolution.weight": self.weights,
            "layer.states": self.states.copy(),
            "attended": np.full(shape, np.nan, np.float32),
        }
        results = runner(arrays, planner.launches(layer, *bucket, mode))
        return results["attended"], results["layer.states"]

    def run_reference(self, mode):
        states = self.states.copy()
        qkv = self.qkv.astype(np.float32)
        weights = self.weights.astype(np.float32)
        out = advance(self.delta, self.spans, qkv, self.gates, weights, states, mode)
        out[self.num_tokens :] = np.nan
        return out, states

    def resumable(self, mode):
        """Return each state that the step writes, with each position that a span may start at."""
        pairs = []
        for span in self.spans:
            end = span.start + len(span.tokens)
            for position in range(span.start + 1, end + 1):
                if mode == "verify":
                    pairs.append((span.hybrid_table[(end - 1) // BLOCK_SIZE], position))
                elif position == end or position % BLOCK_SIZE == 0:
                    pairs.append((span.hybrid_table[(position - 1) // BLOCK_SIZE], position))
        return [(block, position) for block, position in pairs if block >= 0]

    @np.errstate(all="ignore")
    def state_at(self, items, position):
        """Return all that a span at `position` gets from a state, however that is stored."""
        state = State(self.layout, items.copy())
        assert (state.base_positions == state.base_positions[0]).all()
        assert 0 <= position - state.base_positions[0] <= MAX_PENDING
        state.apply_pending(position)
        return np.append(state.matrices, state.conv_inputs_before(position, self.delta.taps - 1))


def assert_close(actual, expected, dtype):
    """Compare row by row, and return which rows are finite. Those must be the same rows."""
    actual = np.reshape(actual, (len(actual), -1))
    expected = np.reshape(expected, (len(expected), -1))
    finite = np.isfinite(expected).all(axis=1)
    assert np.isfinite(actual).all(axis=1).tolist() == finite.tolist()
    assert np.isnan(actual[np.isnan(expected).all(axis=1)]).all()
    tolerance = TOLERANCE[dtype.name] * np.abs(expected[finite]).max(initial=0)
    assert np.abs(actual[finite] - expected[finite]).max(initial=0) <= tolerance
    return finite


def check(runner, step, mode="mixed"):
    """Compare the kernels with the reference, and return which tokens have finite results."""
    out, states = step.run(runner, mode)
    expected_out, expected_states = step.run_reference(mode)
    written = step.resumable(mode)
    if written:
        actual = [step.state_at(states[block], at) for block, at in written]
        expected = [step.state_at(expected_states[block], at) for block, at in written]
        assert_close(actual, expected, step.dtype)
    for block in set(range(len(states))) - {block for block, _ in written}:
        assert states[block].tobytes() == step.states[block].tobytes()
    return assert_close(out, expected_out, step.dtype)[: step.num_tokens]


def token_by_token(delta, qkv, gates, weights):
    """Yield the results of the delta rule as it is defined, in FP64."""
    inputs = np.pad(qkv[:, : delta.channels].astype(float), [(delta.taps - 1, 0), (0, 0)])
    matrices = np.zeros((delta.value_heads, delta.value_dim, delta.key_dim))
    all_keys = delta.key_heads * delta.key_dim
    for token, (beta, log_decay) in enumerate(gates):
        x = (inputs[token : token + delta.taps] * weights.astype(float)).sum(axis=0)
        *vectors, value = np.split(x / (1 + np.exp(-x)), [all_keys, 2 * all_keys])
        vectors = np.reshape(vectors, (2, delta.key_heads, -1, 1))
        vectors /= np.sqrt(np.square(vectors).sum(axis=2, keepdims=True) + 1e-6)
        query, key = vectors.repeat(delta.value_heads // delta.key_heads, axis=1)
        matrices *= np.exp(log_decay)[:, None, None]
        error = value.reshape(delta.value_heads, -1, 1) - matrices @ key
        matrices += beta[:, None, None] * error * key.swapaxes(1, 2)
        yield (matrices @ query)[:, :, 0] / delta.key_dim**0.5


def run_history(run_step, delta, dtype):
    """Take one state through HISTORY. Return the accepted tokens' results, and the true ones."""
    random = np.random.default_rng(1)
    step = Step(delta, dtype, [])
    accepted = []
    for mode, num_tokens, num_accepted in HISTORY:
        step.qkv, step.gates = random_tokens(random, delta, step.dtype, num_tokens)
        step.qkv[num_accepted + 1 : num_tokens] = np.inf  # Rejected drafts may be anything.
        step.num_tokens = num_tokens
        table = array("i", [0] * 4)
        step.spans = [Span([0] * num_tokens, len(accepted), array("i"), hybrid_table=table)]
        out, step.states = run_step(step, mode)
        accepted += list(zip(step.qkv, step.gates, out, strict=True))[:num_accepted]
    qkv, gates, results = map(np.array, zip(*accepted, strict=True))
    return results, np.array(list(token_by_token(delta, qkv, gates, step.weights)))


def check_history(runner, delta, dtype):
    results = run_history(lambda step, mode: step.run(runner, mode), delta, dtype)
    assert assert_close(*results, DTYPES[dtype]).all()


def repeat_a_token(step, num_tokens):
    step.qkv[:num_tokens] = step.qkv[0]
    step.gates[:num_tokens, 0] = 0.999
    step.gates[:num_tokens, 1] = 0


def test_the_reference_follows_the_rule_and_undoes_rejected_drafts():
    np.testing.assert_allclose(*run_history(Step.run_reference, ODD, "float32"), atol=2e-6)


def test_the_kernels_follow_the_rule_and_undo_rejected_drafts(in_interpreter):
    check_history(in_interpreter, TINY, "float32")


@pytest.mark.parametrize(("mode", "sizes"), [("mixed", EDGES), ("verify", DRAFTS)])
@pytest.mark.parametrize(("delta", "dtype"), [(TINY, "float32"), (ODD, "float16")])
def test_in_the_interpreter(delta, dtype, mode, sizes, in_interpreter):
    assert check(in_interpreter, Step(delta, dtype, sizes), mode).all()


def test_a_step_without_spans_changes_nothing(in_interpreter):
    assert not len(check(in_interpreter, Step(TINY, "float16", [])))


def test_a_repeated_token(in_interpreter):
    delta = Delta(key_heads=2, value_heads=4, key_dim=16, value_dim=4, taps=1)
    step = Step(delta, "float16", [(0, 128)])
    repeat_a_token(step, 128)
    assert check(in_interpreter, step).all()


@pytest.mark.parametrize("mode", ["mixed", "verify"])
def test_an_overflow_reaches_only_later_tokens(mode, in_interpreter):
    step = Step(TINY, "float16", [(10, 3)] * 5 + [(4, 1)])
    step.qkv[1, TINY.key_dim] = np.inf
    step.qkv[4, TINY.channels - 1] = np.inf
    step.gates[7, 0] = np.nan
    step.gates[10, 1] = np.nan
    step.gates[13, 1] = -np.inf  # This only forgets the state.
    assert check(in_interpreter, step, mode).tolist() == [1, 0, 0] * 4 + [1] * 4


ON_GPU = [*((QWEN, dtype) for dtype in DTYPES), (TINY, "float32"), (ODD, "float16")]


@pytest.mark.gpu
@pytest.mark.parametrize(("delta", "dtype"), ON_GPU)
def test_a_mixed_step_on_the_gpu(delta, dtype, on_gpu):
    sizes = [(0, 200), (9, 10), *EDGES, (200_000, 400), *[(n, 1) for n in range(120, 140)]]
    step = Step(delta, dtype, sizes)
    repeat_a_token(step, 200)
    step.qkv[205, delta.channels - 1] = np.inf
    assert np.flatnonzero(~check(on_gpu, step)).tolist() == [205, 206, 207, 208, 209]


@pytest.mark.gpu
@pytest.mark.parametrize(("delta", "dtype"), ON_GPU)
def test_verifying_and_undoing_on_the_gpu(delta, dtype, on_gpu):
    step = Step(delta, dtype, [(5, 8), (9, 4), *DRAFTS, *[(n, 2) for n in range(120, 130)]])
    repeat_a_token(step, 8)
    step.qkv[10, delta.channels - 1] = np.inf
    assert np.flatnonzero(~check(on_gpu, step, "verify")).tolist() == [10, 11]
    check_history(on_gpu, delta, dtype)


def test_the_kernels_compile_for_little_shared_memory():
    layer = layer_of(QWEN)
    planner = GatedDeltaRule(layer.config, DTYPES["bfloat16"], SMALL_GPU)
    launches = planner.launches(layer, 8, 8, "mixed") + planner.launches(layer, 64, 8, "verify")
    binaries = compiler.build_all([launch.kernel for launch in launches], SMALL_GPU, 1)
    assert all(code.startswith(b"\x7fELF") for code, _ in binaries)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("count", [2, 18, 66])
def test_the_work_lists_hold_the_most_chunks(dtype, count):
    planner = GatedDeltaRule(layer_of(QWEN).config, DTYPES[dtype], SMALL_GPU)
    table = array("i", range(3))
    for spans in [Span([0] * count, 63, table)] * MAX_CHUNKS, [Span([0], 63, table)] * count:
        sizes = planner.input_sizes(sum(len(span.tokens) for span in spans), len(spans))
        work_lists = planner.plan(spans, "mixed", 0)
        assert all(len(words) <= sizes[name] for name, words in work_lists.items())
