"""Triton functions for the online softmax of FlashAttention.

A `softmax` is a tuple: each row's running max, its denominator, and its accumulator of weighted
values. Scores are in base 2, because the GPU computes exp2 directly.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # The running max of a row that has seen no key.


@triton.jit
def initial_softmax(query, sinks, first_row, split, GROUP: tl.constexpr, HAS_SINKS: tl.constexpr):
    """Return the softmax before any key. The first split counts the attention sinks."""
    BLOCK_M: tl.constexpr = query.shape[0]
    running_max = tl.full([BLOCK_M], LOWEST, tl.float32)
    denominator = tl.zeros([BLOCK_M], tl.float32)
    if HAS_SINKS:
        sink = tl.load(sinks + (first_row + tl.arange(0, BLOCK_M)) % GROUP).to(tl.float32)
        running_max = tl.where(split == 0, sink * LOG2_E, running_max)
        denominator = tl.where(split == 0, 1.0, denominator)
    return running_max, denominator, tl.zeros([BLOCK_M, query.shape[1]], tl.float32)


@triton.jit
def add_keys(softmax, query, key, value, visible, scale, SOFTCAP: tl.constexpr):
    """Add a block of keys and values. `visible` is a mask of rows by keys, or None."""
    running_max, denominator, accumulator = softmax
    products = tl.dot(query, tl.trans(key), input_precision="ieee")
    scores, factor = _scores(products, scale, SOFTCAP)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_max = tl.maximum(running_max, tl.max(scores, 1) * factor)
    rescale = tl.exp2(running_max - new_max)
    weights = tl.exp2(scores * factor - new_max[:, None])
    denominator = denominator * rescale + tl.sum(weights, 1)
    accumulator *= rescale[:, None]
    accumulator = tl.dot(weights.to(value.dtype), value, accumulator, input_precision="ieee")
    return new_max, denominator, accumulator


@triton.jit
def add_key(softmax, query, key, value, visible, scale, SOFTCAP: tl.constexpr):
    """Add one key and value, without the tensor cores, to a softmax that has no values yet."""
    running_max, denominator, _ = softmax
    products = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1)
    score, factor = _scores(products, scale, SOFTCAP)
    score = tl.where(visible, score * factor, -float("inf"))
    new_max = tl.maximum(running_max, score)
    weight = tl.exp2(score - new_max)
    denominator = denominator * tl.exp2(running_max - new_max) + weight
    return new_max, denominator, weight[:, None] * value.to(tl.float32)


@triton.jit
def _scores(products, scale, SOFTCAP: tl.constexpr):
    """Return scores, and a positive factor that they still lack. The caller applies it."""
    if SOFTCAP > 0:
        scores = 1 - 2 / (tl.exp(products * (scale * 2 / SOFTCAP)) + 1)  # This is tanh.
        factor = SOFTCAP * LOG2_E
    else:
        scores = products
        factor = scale * LOG2_E
    return scores, factor
