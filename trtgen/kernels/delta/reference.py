"""The gated delta rule in NumPy. The CPU executor runs this, and the kernels must agree with it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.delta.state import MAX_PENDING, RING_SLOTS, StateLayout
from trtgen.kernels.span import BLOCK_SIZE, Span, StepMode, blocks_for
from trtgen.models.config import Delta

Floats = NDArray[np.float32]

EPSILON = 1e-6  # This is added to the squared lengths of queries and keys.


class State:
    """Views of one recurrent state's parts, which state.py describes."""

    def __init__(self, layout: StateLayout, items: Floats) -> None:
        heads = layout.value_heads
        self.items = items
        self.matrices = items[: layout.base_positions].reshape(heads, layout.value_dim, -1)
        self.base_positions = items[layout.base_positions : layout.updates]
        self.updates = items[layout.updates : layout.keys].reshape(RING_SLOTS, heads, -1)
        self.keys = items[layout.keys : layout.log_decays].reshape(RING_SLOTS, layout.key_heads, -1)
        self.log_decays = items[layout.log_decays : layout.conv_inputs].reshape(RING_SLOTS, heads)
        self.conv_inputs = items[layout.conv_inputs :].reshape(layout.conv_slots, -1)

    def apply_pending(self, position: int) -> None:
        """Bring the matrices from their base position to `position`."""
        slots = np.arange(int(self.base_positions[0]), position) % RING_SLOTS
        if len(slots):
            self.apply(self.updates[slots], self.keys[slots], self.log_decays[slots], position)

    def apply(self, updates: Floats, keys: Floats, log_decays: Floats, end: int) -> None:
        """Add to the matrices the rank-one updates of the tokens that end at position `end`."""
        fades = np.exp(np.cumsum(log_decays[::-1], axis=0)[::-1])
        faded = updates.copy()
        faded[:-1] *= fades[1:, :, None]
        keys = keys.repeat(len(self.matrices) // keys.shape[1], axis=1)
        self.matrices *= fades[0, :, None, None]
        self.matrices += faded.transpose(1, 2, 0) @ keys.swapaxes(0, 1)
        self.base_positions[:] = end

    def defer(self, updates: Floats, keys: Floats, log_decays: Floats, end: int) -> None:
        """Keep those updates in the rings instead, where a later span may undo them."""
        assert len(updates) <= MAX_PENDING
        slots = np.arange(end - len(updates), end) % RING_SLOTS
        self.updates[slots] = updates
        self.keys[slots] = keys
        self.log_decays[slots] = log_decays

    def conv_inputs_before(self, position: int, count: int) -> Floats:
        positions = np.arange(position - count, position)
        stored = self.conv_inputs[positions % len(self.conv_inputs)]
        return np.where(positions[:, None] >= 0, stored, np.float32(0))

    def store_conv_inputs(self, inputs: Floats, end: int) -> None:
        inputs = inputs[-len(self.conv_inputs) :]
        self.conv_inputs[np.arange(end - len(inputs), end) % len(self.conv_inputs)] = inputs


@np.errstate(all="ignore")  # The sampler reports what is not finite.
def advance(
    delta: Delta,
    spans: Sequence[Span],
    qkv: Floats,  # [tokens, channels or more]
    gates: Floats,  # [tokens, 2 * value_heads]: the betas, and then the log decays
    conv_weights: Floats,  # [taps, channels]
    states: Floats,  # [hybrid blocks, StateLayout.size]
    mode: StepMode = "mixed",
) -> Floats:
    """Advance the spans' states, and return the results as [tokens, value_heads, value_dim].

    A span starts from zeros, or from the state that its hybrid table has for the position before
    it. Each table entry of its own positions gets the state after the last token there. A span that
    verifies drafts writes only its last entry, and the next span may start after any of its tokens.
    """
    layout = StateLayout.of(delta)
    out = np.empty((len(qkv), delta.value_heads, delta.value_dim), np.float32)
    token = 0
    for span in spans:
        table = span.hybrid_blocks
        start = span.start
        end = start + len(span.tokens)
        state = State(layout, np.zeros(layout.size, np.float32))
        if start:
            state.items[:] = states[table[(start - 1) // BLOCK_SIZE]]
            state.apply_pending(start)
        last_block = blocks_for(end) - 1
        first_block = last_block if mode == "verify" else start // BLOCK_SIZE
        for block in range(first_block, last_block + 1):
            stop = min(end, (block + 1) * BLOCK_SIZE)
            tokens = slice(token, token + stop - start)
            convolved = _convolve(state, qkv[tokens, : delta.channels], conv_weights, start)
            betas, log_decays = gates[tokens].reshape(stop - start, 2, -1).swapaxes(0, 1)
            out[tokens], updates, keys = _scan(delta, state.matrices, convolved, betas, log_decays)
            write = state.defer if mode == "verify" else state.apply
            write(updates, keys, log_decays, stop)
            if table[block] >= 0:
                states[table[block]] = state.items
            token = tokens.stop
            start = stop
    return out


def _convolve(state: State, inputs: Floats, weights: Floats, start: int) -> Floats:
    """Return the short causal convolution after its SiLU, and store its inputs in the state."""
    padded = np.vstack([state.conv_inputs_before(start, len(weights) - 1), inputs])
    state.store_conv_inputs(inputs, start + len(inputs))
    x = np.sum([padded[tap:][: len(inputs)] * weight for tap, weight in enumerate(weights)], 0)
    activated: Floats = x / (1 + np.exp(-x))
    return activated


def _scan(
    delta: Delta, matrices: Floats, convolved: Floats, betas: Floats, log_decays: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the tokens' results, updates and normalized keys. The matrices stay unchanged.

    For each token, S *= decay, update = beta * (v - S k), S += outer(update, k), and the result is
    S q. A pass over S for each token is slow, so S is kept as the old matrix and its updates.
    """
    num_tokens = len(convolved)
    heads = delta.value_heads
    first_value = 2 * delta.key_heads * delta.key_dim
    values = convolved[:, first_value:].reshape(num_tokens, heads, -1)
    vectors = convolved[:, :first_value].reshape(num_tokens, 2, delta.key_heads, -1)
    vectors = vectors / np.sqrt(np.square(vectors).sum(axis=3, keepdims=True) + EPSILON)
    keys = vectors[:, 1]
    # From here on, the axes are: query or key, value head, token, dimension.
    vectors = vectors.transpose(1, 2, 0, 3).repeat(heads // delta.key_heads, axis=1)
    from_matrices = vectors @ matrices.swapaxes(1, 2)
    overlaps = vectors @ vectors[1].swapaxes(1, 2)

    # How far the old matrix and each update have decayed.
    fades = np.ones((heads, 1 + num_tokens), np.float32)
    updates = np.empty_like(from_matrices[0])
    out = np.empty_like(values)
    for token in range(num_tokens):
        fades[:, : token + 1] *= np.exp(log_decays[token, :, None])
        weights = overlaps[:, :, token, :token] * fades[:, 1 : token + 1]
        from_updates = (weights[:, :, None] @ updates[:, :token])[:, :, 0]
        by_query, by_key = fades[:, :1] * from_matrices[:, :, token] + from_updates
        updates[:, token] = betas[token, :, None] * (values[token] - by_key)
        out[token] = by_query + overlaps[0, :, token, token, None] * updates[:, token]
    out *= delta.key_dim**-0.5
    return out, updates.swapaxes(0, 1), keys
