"""Triton functions for the linear algebra that the delta rule's kernels share."""

import triton
import triton.language as tl

EPSILON = tl.constexpr(1e-6)
MIN_LOG_DECAY = tl.constexpr(-30.0)  # Lower ones forget no more, and cost their sums precision.


@triton.jit
def l2_normalize(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + EPSILON)


@triton.jit
def dot(a, b, accumulator=None):
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def checked_log_decays(log_decays, keys, values, betas):
    """Clamp the tokens' log decays, and make them NaN for tokens whose inputs are not finite.

    Their running sum then marks the tokens that must stay out of matmuls, where 0 * NaN would
    reach earlier tokens too.
    """
    zero_or_nan = tl.sum(keys.to(tl.float32) * 0, 1) + tl.sum(values.to(tl.float32) * 0, 1)
    clamped = tl.where(log_decays < MIN_LOG_DECAY, MIN_LOG_DECAY, log_decays)
    return clamped + zero_or_nan + betas * 0


@triton.jit
def invert_triangle(below, BLOCK: tl.constexpr, dtype: tl.constexpr):
    """Invert I + `below`, which is zero except below the diagonal, in blocks of BLOCK rows.

    The inverses of neighbouring blocks on the diagonal are joined in pairs. No factor exceeds 1, so
    FP16 serves both 16-bit dtypes. A power series would take as few matmuls, but when a token
    repeats, its terms reach 1e17 before they cancel.
    """
    narrow: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    indices = tl.arange(0, below.shape[0])
    distance = indices[:, None] ^ indices[None, :]
    negated = (-below).to(narrow)  # Rounding only once keeps a chunk's errors from adding up.
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, negated.to(tl.float32), 0.0))
    size = 2
    while size < BLOCK:
        corners = tl.where((distance >= size) & (distance < 2 * size), negated, 0.0).to(narrow)
        blocks = inverse.to(narrow)
        inverse = dot(dot(blocks, corners).to(narrow), blocks, inverse)
        size *= 2
    return inverse.to(narrow)
