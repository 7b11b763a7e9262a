"""The Triton kernels of paged attention. planner.py plans them, and reference.py computes the same.

A program attends for one KV head of one tile: a few tokens of a sequence, against one split of its
keys. The rows of its matmuls are those tokens times the query heads that share the KV head.

    qkv                      [tokens, QKV_STRIDE], whose rows start with queries, keys and values
    queries, out             [tokens, NUM_HEADS, HEAD_DIM]
    key_cache, value_cache   [blocks, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    kv_scales                [blocks, NUM_KV_HEADS, BLOCK_SIZE], if those two hold 8-bit codes
    cos_sin                  [positions, ROTARY_DIM]: RoPE's cosines, and then its sines

BLOCK_M is the number of rows, BLOCK_N the number of keys in a loop iteration, and BLOCK_D the
padded HEAD_DIM. With SHARES_KV, an earlier layer has stored the keys and values. `qkv` has none.

Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl

from trtgen.kernels.attention.kv_cache import (
    as_cached,
    attend_to_cache,
    load_key_value,
    load_rotated,
    store_key_value,
)
from trtgen.kernels.attention.softmax import add_key, add_keys, initial_softmax
from trtgen.kernels.attention.split_kv import finish_split, split_range
from trtgen.kernels.attention.tiles import TILE_WORDS, load_split, load_tile, query_rows
from trtgen.kernels.prefetch import prefetch_weights


@triton.jit
def decode(
    qkv, out, key_cache, value_cache, kv_scales, cos_sin, sinks, tiles, positions, block_tables,
    partials, arrivals, scale, window, next_matrix, prefetch_bytes, matrices_end,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr, QKV_STRIDE: tl.constexpr, SOFTCAP: tl.constexpr,
    SHARES_KV: tl.constexpr, HAS_SINKS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    MERGE_ROWS: tl.constexpr, MERGE_SPLITS: tl.constexpr, PREFETCH_PROGRAMS: tl.constexpr,
):  # fmt: skip
    """Attend for spans of one token. Also apply RoPE to that token, and store it in the cache."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    tile = tiles + tl.program_id(0) // NUM_KV_HEADS * TILE_WORDS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    token, num_tokens, position, table_offset, rope_offset = load_tile(tile, positions)
    split, num_splits, first_partial = load_split(tile, kv_head, NUM_KV_HEADS)
    if num_tokens > 0:
        rows = tl.arange(0, BLOCK_M)[:, None]
        dims = tl.arange(0, BLOCK_D)[None, :]
        in_head = dims < HEAD_DIM
        qkv += token * QKV_STRIDE
        cos_sin += (rope_offset + position) * ROTARY_DIM
        cache = key_cache, value_cache, block_tables + table_offset, kv_head, kv_scales
        query_at = qkv + (kv_head * GROUP + rows) * HEAD_DIM
        query = load_rotated(query_at, cos_sin, dims, (rows < GROUP) & in_head, ROTARY_DIM)
        softmax = initial_softmax(query, sinks + kv_head * GROUP, 0, split, GROUP, HAS_SINKS)
        if SHARES_KV:
            cached_end = position + 1
        else:
            # The new token comes from registers, so no load has to wait for a store.
            cached_end = position
            key_at = qkv + (NUM_HEADS + kv_head) * HEAD_DIM
            value_at = key_at + NUM_KV_HEADS * HEAD_DIM
            key, value = load_key_value(key_at, value_at, cos_sin, dims, in_head, ROTARY_DIM)
            seen_key, seen_value = as_cached(cache, key, value)
            softmax = add_key(softmax, query, seen_key, seen_value, split == 0, scale, SOFTCAP)
            if split == 0:
                store_key_value(
                    cache, key, value, position, True, NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE
                )

        first_visible = position - window + 1
        begin, end = split_range(first_visible, cached_end, split, num_splits, BLOCK_N)
        softmax = attend_to_cache(
            softmax, query, cache, begin, end, first_visible, position, scale,
            NUM_KV_HEADS, HEAD_DIM, SOFTCAP, BLOCK_SIZE, BLOCK_N, MASKED=True,
        )  # fmt: skip
        out += (token * NUM_HEADS + kv_head * GROUP) * HEAD_DIM
        finish_split(
            softmax, out, 0, GROUP, partials, arrivals, split, num_splits, first_partial,
            NUM_HEADS, GROUP, HEAD_DIM, MERGE_ROWS, MERGE_SPLITS,
        )  # fmt: skip
    _prefetch_in_last_programs(next_matrix, prefetch_bytes, matrices_end, PREFETCH_PROGRAMS)


@triton.jit
def verify(
    qkv, out, key_cache, value_cache, kv_scales, cos_sin, sinks, tiles, positions, block_tables,
    partials, arrivals, scale, window, num_row_groups, next_matrix, prefetch_bytes, matrices_end,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr, QKV_STRIDE: tl.constexpr, SOFTCAP: tl.constexpr,
    SHARES_KV: tl.constexpr, HAS_SINKS: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    TILE_TOKENS: tl.constexpr, MERGE_ROWS: tl.constexpr, MERGE_SPLITS: tl.constexpr,
    PREFETCH_PROGRAMS: tl.constexpr,
):  # fmt: skip
    """Do what `decode` does, for spans of up to TILE_TOKENS tokens.

    A span's rows are divided among `num_row_groups` programs, which keeps each merge short.
    """
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    programs_per_tile = NUM_KV_HEADS * num_row_groups
    program = tl.program_id(0) % programs_per_tile
    tile = tiles + tl.program_id(0) // programs_per_tile * TILE_WORDS
    kv_head = program % NUM_KV_HEADS
    first_row = program // NUM_KV_HEADS * BLOCK_M
    token, num_tokens, position, table_offset, rope_offset = load_tile(tile, positions)
    split, num_splits, first_partial = load_split(tile, program, programs_per_tile)
    num_rows = tl.minimum(num_tokens * GROUP - first_row, BLOCK_M)
    if num_rows > 0:
        dims = tl.arange(0, BLOCK_D)[None, :]
        qkv += token * QKV_STRIDE
        cos_sin += (rope_offset + position) * ROTARY_DIM
        cache = key_cache, value_cache, block_tables + table_offset, kv_head, kv_scales
        if SHARES_KV:
            cached_end = position + num_tokens
        else:
            # The last split has the fewest cached keys, so it also takes the span's own.
            cached_end = position
            is_last_split = split == num_splits - 1
            new_tokens = tl.arange(0, TILE_TOKENS)[:, None]
            is_new = new_tokens < tl.where(is_last_split, num_tokens, 0)
            key_at = qkv + new_tokens * QKV_STRIDE + (NUM_HEADS + kv_head) * HEAD_DIM
            key, value = load_key_value(
                key_at, key_at + NUM_KV_HEADS * HEAD_DIM, cos_sin + new_tokens * ROTARY_DIM, dims,
                is_new & (dims < HEAD_DIM), ROTARY_DIM,
            )  # fmt: skip

        row_tokens, row_offsets = query_rows(first_row, kv_head, GROUP, HEAD_DIM, BLOCK_M)
        query = load_rotated(
            qkv + row_tokens * QKV_STRIDE + row_offsets, cos_sin + row_tokens * ROTARY_DIM, dims,
            (row_tokens < num_tokens) & (dims < HEAD_DIM), ROTARY_DIM,
        )  # fmt: skip
        sinks += kv_head * GROUP
        softmax = initial_softmax(query, sinks, first_row, split, GROUP, HAS_SINKS)
        first_visible = position + row_tokens - window + 1
        last_visible = position + (row_tokens if CAUSAL else num_tokens - 1)
        begin, end = split_range(position - window + 1, cached_end, split, num_splits, BLOCK_N)
        softmax = attend_to_cache(
            softmax, query, cache, begin, end, first_visible, last_visible, scale,
            NUM_KV_HEADS, HEAD_DIM, SOFTCAP, BLOCK_SIZE, BLOCK_N, MASKED=True,
        )  # fmt: skip

        if not SHARES_KV:  # noqa: SIM102 (only this condition is known to the compiler)
            if is_last_split:
                key_positions = position + tl.arange(0, TILE_TOKENS)[None, :]
                visible = (key_positions >= first_visible) & (key_positions <= last_visible)
                seen_key, seen_value = as_cached(cache, key, value)
                softmax = add_keys(softmax, query, seen_key, seen_value, visible, scale, SOFTCAP)
                if first_row == 0:
                    store_key_value(
                        cache, key, value, position + new_tokens, is_new,
                        NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE,
                    )  # fmt: skip
        out += (token * NUM_HEADS + kv_head * GROUP) * HEAD_DIM
        finish_split(
            softmax, out, first_row, num_rows, partials, arrivals, split, num_splits, first_partial,
            NUM_HEADS, GROUP, HEAD_DIM, MERGE_ROWS, MERGE_SPLITS,
        )  # fmt: skip
    _prefetch_in_last_programs(next_matrix, prefetch_bytes, matrices_end, PREFETCH_PROGRAMS)


@triton.jit
def prefill(
    queries, out, key_cache, value_cache, kv_scales, sinks, tiles, positions, block_tables,
    partials, arrivals, scale, window, last_keys,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr, HAS_SINKS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    MERGE_ROWS: tl.constexpr, MERGE_SPLITS: tl.constexpr,
):  # fmt: skip
    """Attend for prompt chunks, after `prepare_prefill`."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    tile = tiles + tl.program_id(0) // NUM_KV_HEADS * TILE_WORDS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    token, num_tokens, position, table_offset, _ = load_tile(tile, positions)
    split, num_splits, first_partial = load_split(tile, kv_head, NUM_KV_HEADS)
    if num_tokens > 0:
        dims = tl.arange(0, BLOCK_D)[None, :]
        row_tokens, row_offsets = query_rows(0, kv_head, GROUP, HEAD_DIM, BLOCK_M)
        query_at = queries + (token + row_tokens) * NUM_HEADS * HEAD_DIM + row_offsets
        query = tl.load(query_at + dims, (row_tokens < num_tokens) & (dims < HEAD_DIM), 0.0)
        softmax = initial_softmax(query, sinks + kv_head * GROUP, 0, split, GROUP, HAS_SINKS)
        cache = key_cache, value_cache, block_tables + table_offset, kv_head, kv_scales
        last_visible = position + row_tokens
        first_visible = last_visible - window + 1
        tile_end = position + num_tokens
        if last_keys is not None:  # The tokens of an image see the keys up to that image's end.
            last_of_image = tl.load(last_keys + token + row_tokens, row_tokens < num_tokens, 0)
            last_visible = tl.maximum(last_visible, last_of_image)
            tile_end = tl.maximum(tile_end, tl.max(last_of_image) + 1)

        # Unless a sliding window hides some, all rows see the keys before the tile without a mask.
        begin, end = split_range(position - window + 1, tile_end, split, num_splits, BLOCK_N)
        unmasked_end = tl.where(tile_end <= window, position // BLOCK_N * BLOCK_N, 0)
        unmasked_end = tl.minimum(tl.maximum(unmasked_end, begin), end)
        softmax = attend_to_cache(
            softmax, query, cache, begin, unmasked_end, first_visible, last_visible, scale,
            NUM_KV_HEADS, HEAD_DIM, SOFTCAP, BLOCK_SIZE, BLOCK_N, MASKED=False,
        )  # fmt: skip
        softmax = attend_to_cache(
            softmax, query, cache, unmasked_end, end, first_visible, last_visible, scale,
            NUM_KV_HEADS, HEAD_DIM, SOFTCAP, BLOCK_SIZE, BLOCK_N, MASKED=True,
        )  # fmt: skip
        out += (token * NUM_HEADS + kv_head * GROUP) * HEAD_DIM
        finish_split(
            softmax, out, 0, num_tokens * GROUP, partials, arrivals, split, num_splits,
            first_partial, NUM_HEADS, GROUP, HEAD_DIM, MERGE_ROWS, MERGE_SPLITS,
        )  # fmt: skip


@triton.jit
def _prefetch_in_last_programs(start, num_bytes, matrices_end, NUM_PROGRAMS: tl.constexpr):
    """Let the grid's last programs, which seldom have a tile, fetch the next matmul's weights.

    More programs would fetch faster, and thereby delay the loads of those that attend.
    """
    if NUM_PROGRAMS > 0:
        program = tl.num_programs(0) - 1 - tl.program_id(0)
        if program < NUM_PROGRAMS:
            prefetch_weights(start, num_bytes, matrices_end, program, NUM_PROGRAMS)
