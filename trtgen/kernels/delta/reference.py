"""The gated delta rule in NumPy. The CPU executor uses this, and the kernels must agree with it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.span import BLOCK_SIZE, Span, StepMode, blocks_for
from trtgen.models.config import Delta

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
    mode: StepMode = "mixed",
) -> Floats:
    """The results, [tokens, value_heads, value_dim].

    A span starts from the state in the recent block of the position before it, or from zeros. Each
    recent block that it has among its own positions gets the state after the last token there.
    A state is the heads' matrices [value_dim, key_dim], and then the latest inputs, each in the row
    of its position modulo `taps`.
    """
    heads, taps, size = delta.value_heads, delta.taps, delta.key_dim * delta.value_dim
    out, token = np.empty((len(qkv), heads, delta.value_dim), np.float32), 0
    for span in spans:
        table, start, end = span.hybrid_blocks, span.start, span.start + len(span.tokens)
        state = np.zeros(delta.state_items, np.float32)
        if start:
            state[:] = states[table[(start - 1) // BLOCK_SIZE]]
        matrices = state[: heads * size].reshape(heads, delta.value_dim, -1)
        ring = state[heads * size :].reshape(taps, -1)
        for index in range(start // BLOCK_SIZE, blocks_for(end)):
            first, stop = max(start, index * BLOCK_SIZE), min(end, (index + 1) * BLOCK_SIZE)
            own = slice(token, token := token + stop - first)
            inputs = np.vstack([np.roll(ring, -first, axis=0), qkv[own, : delta.channels]])
            ring[:] = np.roll(inputs[-taps:], stop, axis=0)
            x = np.sum([inputs[n + 1 :][: stop - first] * convolution[n] for n in range(taps)], 0)
            out[own] = _steps(delta, x / (1 + np.exp(-x)), gates[own], matrices)
            if table[index] >= 0:
                states[table[index]] = state
    return out


def _steps(delta: Delta, x: Floats, gates: Floats, matrices: Floats) -> Floats:
    """For each token: S *= decay, then S += outer(strength * (v - S k), k), and the result is S q.

    A pass over S for each token is slow. So until the end, S is the old matrix and a list of what
    each token has written, with how far each of them has faded.
    """
    count, heads, keys = len(x), delta.value_heads, 2 * delta.key_heads * delta.key_dim
    both = x[:, :keys].reshape(count, 2, delta.key_heads, -1).transpose(1, 2, 0, 3)
    both = both / np.sqrt(np.square(both).sum(axis=3, keepdims=True) + EPSILON)
    both = both.repeat(heads // delta.key_heads, axis=1)  # [q and k, heads, tokens, key_dim]
    old, overlaps = both @ matrices.swapaxes(1, 2), both @ both[1].swapaxes(1, 2)
    values, fades = x[:, keys:].reshape(count, heads, -1), np.ones((heads, 1 + count), np.float32)
    out, written = np.empty_like(values), np.empty_like(old[0])
    for n, (strength, decay) in enumerate(gates.reshape(count, 2, heads, 1)):
        fades[:, : n + 1] *= np.exp(decay)
        recent = (overlaps[:, :, n, :n] * fades[:, 1 : n + 1])[:, :, None] @ written[:, :n]
        by_query, by_key = fades[:, :1] * old[:, :, n] + recent[:, :, 0]
        written[:, n] = strength * (values[n] - by_key)
        out[n] = by_query + overlaps[0, :, n, n, None] * written[:, n]
    matrices *= fades[:, :1, None]
    matrices += (written * fades[:, 1:, None]).swapaxes(1, 2) @ both[1]
    out *= delta.key_dim**-0.5
    return out
