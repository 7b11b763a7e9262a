"""The gated delta rule in NumPy. The CPU executor uses this, and the kernels must agree with it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.span import BLOCK_SIZE, Span
from trtgen.models.spec import Delta

Floats = NDArray[np.float32]

EPSILON = 1e-6  # in the lengths of queries and keys


@np.errstate(all="ignore")  # the sampler reports what is not finite
def advance(
    delta: Delta,
    spans: Sequence[Span],
    qkv: Floats,  # [tokens, channels or more]
    gates: Floats,  # [tokens, 2 * value_heads]: the strengths, and the logarithms of the decays
    convolution: Floats,  # [taps, channels]
    states: Floats,  # [recent blocks, state_items]
) -> Floats:
    """The results, [tokens, value_heads, value_dim].

    A span starts from the state in the recent block of the position before it, or from zeros. Each
    recent block that it has among its own positions gets the state after the last token there.
    A state is the heads' matrices [key_dim, value_dim], and then the latest inputs, each in the row
    of its position modulo `taps`.
    """
    heads, taps, size = delta.value_heads, delta.taps, delta.key_dim * delta.value_dim
    out, token = np.empty((len(qkv), heads, delta.value_dim), np.float32), 0
    for span in spans:
        table, end = span.recent_blocks, span.start + len(span.tokens)
        state = np.zeros(delta.state_items, np.float32)
        if span.start:
            state[:] = states[table[(span.start - 1) // BLOCK_SIZE]]
        matrices = state[: heads * size].reshape(heads, delta.key_dim, -1)
        inputs = state[heads * size :].reshape(taps, -1)
        for position in range(span.start, end):
            inputs[position % taps] = qkv[token, : delta.channels]
            x = (np.roll(inputs, -1 - position, axis=0) * convolution).sum(axis=0)
            out[token] = _step(delta, x / (1 + np.exp(-x)), gates[token], matrices)
            token += 1
            is_last = position == end - 1 or (position + 1) % BLOCK_SIZE == 0
            if is_last and (block := table[position // BLOCK_SIZE]) >= 0:
                states[block] = state
    return out


def _step(delta: Delta, x: Floats, gates: Floats, matrices: Floats) -> Floats:
    heads, keys = delta.value_heads, 2 * delta.key_heads * delta.key_dim
    both = x[:keys].reshape(2, delta.key_heads, 1, -1).repeat(heads // delta.key_heads, axis=1)
    q, k = both / np.sqrt(np.square(both).sum(axis=3, keepdims=True) + EPSILON)
    strength, decay = gates.reshape(2, heads, 1, 1)
    matrices *= np.exp(decay)
    matrices += k.swapaxes(1, 2) * (strength * (x[keys:].reshape(heads, 1, -1) - k @ matrices))
    result: Floats = (q @ matrices)[:, 0] * delta.key_dim**-0.5
    return result
