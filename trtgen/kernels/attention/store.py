"""Triton kernels that fill the KV cache without attending. paged_attention.py has the shapes."""

import triton
import triton.language as tl

from trtgen.kernels.attention.kv_cache import load_key_value, load_rotated, store_key_value
from trtgen.kernels.attention.tiles import TILE_WORDS, load_split, load_tile, query_rows


@triton.jit
def prepare_prefill(
    qkv, queries, key_cache, value_cache, kv_scales, cos_sin, tiles, positions, block_tables,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr, QKV_STRIDE: tl.constexpr, SHARES_KV: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
):  # fmt: skip
    """Apply RoPE to the tokens of prompt chunks, and store their queries, keys and values."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    tile = tiles + tl.program_id(0) // NUM_KV_HEADS * TILE_WORDS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    token, num_tokens, position, _, rope_offset = load_tile(tile, positions)
    split = load_split(tile, kv_head, NUM_KV_HEADS)[0]
    if (num_tokens > 0) & (split == 0):
        dims = tl.arange(0, BLOCK_D)[None, :]
        row_tokens, row_offsets = query_rows(0, kv_head, GROUP, HEAD_DIM, BLOCK_M)
        mask = (row_tokens < num_tokens) & (dims < HEAD_DIM)
        query = load_rotated(
            qkv + (token + row_tokens) * QKV_STRIDE + row_offsets,
            cos_sin + (rope_offset + position + row_tokens) * ROTARY_DIM, dims, mask, ROTARY_DIM,
        )  # fmt: skip
        query_at = queries + (token + row_tokens) * NUM_HEADS * HEAD_DIM + row_offsets
        tl.store(query_at + dims, query, mask)
    if not SHARES_KV:
        _store_tile(
            tile, qkv + NUM_HEADS * HEAD_DIM, key_cache, value_cache, kv_scales, cos_sin, positions,
            block_tables, NUM_KV_HEADS, HEAD_DIM, ROTARY_DIM, QKV_STRIDE, BLOCK_SIZE, BLOCK_D,
            TILE_TOKENS,
        )  # fmt: skip


@triton.jit
def store_kv(
    qkv, key_cache, value_cache, kv_scales, cos_sin, tiles, prefill_tiles, positions, block_tables,
    num_tiles,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
    QKV_STRIDE: tl.constexpr, KEY_OFFSET: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr, TILE_TOKENS: tl.constexpr,
):  # fmt: skip
    """Store keys and values without attending: first for `tiles`, and then for `prefill_tiles`."""
    index = tl.program_id(0) // NUM_KV_HEADS
    tile = tiles + index * TILE_WORDS
    if index >= num_tiles:
        tile = prefill_tiles + (index - num_tiles) * TILE_WORDS
    _store_tile(
        tile, qkv + KEY_OFFSET, key_cache, value_cache, kv_scales, cos_sin, positions, block_tables,
        NUM_KV_HEADS, HEAD_DIM, ROTARY_DIM, QKV_STRIDE, BLOCK_SIZE, BLOCK_D, TILE_TOKENS,
    )  # fmt: skip


@triton.jit
def _store_tile(
    tile, keys, key_cache, value_cache, kv_scales, cos_sin, positions, block_tables,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
    QKV_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
):  # fmt: skip
    """Rotate and store one KV head of a tile's tokens. Only the tile's first split does so."""
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    token, num_tokens, position, table_offset, rope_offset = load_tile(tile, positions)
    split = load_split(tile, kv_head, NUM_KV_HEADS)[0]
    if (num_tokens > 0) & (split == 0):
        new_tokens = tl.arange(0, TILE_TOKENS)[:, None]
        dims = tl.arange(0, BLOCK_D)[None, :]
        is_new = new_tokens < num_tokens
        key_at = keys + (token + new_tokens) * QKV_STRIDE + kv_head * HEAD_DIM
        cos_sin_at = cos_sin + (rope_offset + position + new_tokens) * ROTARY_DIM
        key, value = load_key_value(
            key_at, key_at + NUM_KV_HEADS * HEAD_DIM, cos_sin_at, dims, is_new & (dims < HEAD_DIM),
            ROTARY_DIM,
        )  # fmt: skip
        cache = key_cache, value_cache, block_tables + table_offset, kv_head, kv_scales
        store_key_value(
            cache, key, value, position + new_tokens, is_new, NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE
        )
