"""Triton functions that apply RoPE, and that write and read the paged KV cache.

A `cache` is a tuple: the key cache, the value cache, a sequence's block table, a KV head, and the
scales. Only a cache of 8-bit codes has scales.
"""

import triton
import triton.language as tl

from trtgen.kernels.attention.quantization import dequantize_key_value, quantize_key_value
from trtgen.kernels.attention.softmax import add_keys


@triton.jit
def load_rotated(heads, cos_sin, dims, mask, ROTARY_DIM: tl.constexpr):
    """Load queries or keys, and apply RoPE to the first ROTARY_DIM dimensions of each head."""
    x = tl.load(heads + dims, mask, 0.0)
    if ROTARY_DIM > 0:
        HALF: tl.constexpr = ROTARY_DIM // 2
        rotates = mask & (dims < ROTARY_DIM)
        partner = tl.load(heads + (dims + HALF) % ROTARY_DIM, rotates, 0.0).to(tl.float32)
        cos = tl.load(cos_sin + dims % HALF, rotates, 1.0)
        sin = tl.load(cos_sin + HALF + dims % HALF, rotates, 0.0)
        x = (x.to(tl.float32) * cos + partner * tl.where(dims < HALF, -sin, sin)).to(x.dtype)
    return x


@triton.jit
def load_key_value(key_at, value_at, cos_sin, dims, mask, ROTARY_DIM: tl.constexpr):
    """Load new keys, with RoPE, and their values.

    A value that is not finite becomes zero, and its key becomes NaN. The causal mask can hide a key
    from earlier tokens, but not a value, because 0 * NaN is NaN.
    """
    value = tl.load(value_at + dims, mask, 0.0)
    key = load_rotated(key_at, cos_sin, dims, mask, ROTARY_DIM)
    finite = tl.abs(value.to(tl.float32)) < float("inf")
    key = tl.where(finite, key.to(tl.float32), float("nan")).to(key.dtype)
    return key, tl.where(finite, value, 0.0).to(value.dtype)


@triton.jit
def as_cached(cache, key, value):
    """Round new keys and values as the cache does, so that all kinds of step see the same ones."""
    if cache[0].dtype.element_ty != key.dtype:
        key_codes, value_codes, scales = quantize_key_value(key, value, cache[0].dtype.element_ty)
        key, value = dequantize_key_value(key_codes, value_codes, scales, key.dtype)
    return key, value


@triton.jit
def store_key_value(
    cache, key, value, positions, mask,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    dims = tl.arange(0, key.shape[1])[None, :]
    rows = _cache_rows(cache, positions, mask, NUM_KV_HEADS, BLOCK_SIZE)
    if cache[0].dtype.element_ty != key.dtype:
        key, value, scales = quantize_key_value(key, value, cache[0].dtype.element_ty)
        tl.store(cache[4] + rows + tl.zeros(scales.shape, tl.int32), scales, mask)
    offsets = rows * HEAD_DIM + dims
    tl.store(cache[0] + offsets, key, (dims < HEAD_DIM) & mask)
    tl.store(cache[1] + offsets, value, (dims < HEAD_DIM) & mask)


@triton.jit
def attend_to_cache(
    softmax, query, cache, begin, end, first_visible, last_visible, scale,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the cached keys from `begin`, a multiple of BLOCK_N, up to `end` to an online softmax.

    With MASKED, each row sees only the positions from its `first_visible` to its `last_visible`.
    """
    columns = tl.arange(0, BLOCK_N)
    dims = tl.arange(0, query.shape[1])[None, :]
    offsets = columns[:, None] * HEAD_DIM + dims
    for start in range(begin, end, BLOCK_N):
        block_row = _cache_rows(cache, start, True, NUM_KV_HEADS, BLOCK_SIZE)
        mask = dims < HEAD_DIM
        visible = None
        if MASKED:
            # Past the end lie stale entries, such as those of rejected drafts. They may be NaN.
            mask = mask & (start + columns < end)[:, None]
            key_positions = (start + columns)[None, :]
            visible = (key_positions >= first_visible) & (key_positions <= last_visible)
            visible &= key_positions < end
        key = tl.load(cache[0] + block_row * HEAD_DIM + offsets, mask, 0.0)
        value = tl.load(cache[1] + block_row * HEAD_DIM + offsets, mask, 0.0)
        if key.dtype != query.dtype:
            scales_at = cache[4] + block_row + columns[:, None]
            scales = tl.load(scales_at, (start + columns < end)[:, None], 0)
            key, value = dequantize_key_value(key, value, scales, query.dtype)
        softmax = add_keys(softmax, query, key, value, visible, scale, SOFTCAP)
    return softmax


@triton.jit
def _cache_rows(cache, positions, mask, NUM_KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Return the rows, of HEAD_DIM items each, in which the cache holds these positions."""
    block_table = cache[2]
    kv_head = cache[3]
    blocks = tl.load(block_table + positions // BLOCK_SIZE, mask, 0).to(tl.int64)
    return (blocks * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + positions % BLOCK_SIZE
