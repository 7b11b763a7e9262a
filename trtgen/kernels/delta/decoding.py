"""The delta rule's Triton kernels for short spans, whose positions only the device may know.

A job takes BLOCK_V rows of one head's matrix for one span. Programs take jobs in turns, because a
grid for the largest batch would be slow to find itself idle. chunked.py has the buffers' shapes.

Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl

from trtgen.kernels.delta.rings import (
    MAX_PENDING,
    convolve_at,
    head_columns,
    load_base,
    load_current,
    pending_fades,
    ring_slots,
    store_base,
    store_conv_inputs,
    store_update,
)

HEADER_WORDS = tl.constexpr(2)
ENTRY_WORDS = tl.constexpr(6)
EPSILON = tl.constexpr(1e-6)  # This is added to the squared lengths of queries and keys.


@triton.jit
def decode(
    qkv, gates, conv_weights, states, out, work_list, positions, hybrid_tables, scale,
    LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, JOBS: tl.constexpr, CONV_ROWS: tl.constexpr,
    CONV_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Advance spans of one token. The matrix is written only when MAX_PENDING updates are due."""
    HEADS: tl.constexpr = LAYOUT.value_heads
    num_spans, first_position = _load_header(work_list, positions)
    for job in tl.range(tl.program_id(0), num_spans * JOBS, tl.num_programs(0), disable_licm=True):
        token, _, position, source, target = _load_span(
            work_list, job // JOBS, positions, first_position, hybrid_tables, BLOCK_SIZE
        )
        state = states + source * LAYOUT.size
        target_state = states + target * LAYOUT.size
        head = job % HEADS
        first_row = job % JOBS // HEADS * BLOCK_V
        rows = first_row + tl.arange(0, BLOCK_V)
        dims = tl.arange(0, BLOCK_K)
        matrix, base_position = load_base(
            state, position, head, first_row, rows[:, None], dims[None, :], LAYOUT
        )
        # These loads take the latest slots, so that they need not wait for the base position.
        ages = tl.arange(0, MAX_PENDING)[:, None]
        update_at, key_at, _ = ring_slots(state, position - 1 - ages, head, LAYOUT)
        old_keys = tl.load(key_at + dims[None, :], dims[None, :] < LAYOUT.key_dim, 0.0)
        tl.debug_barrier()  # This keeps the compiler from delaying the large loads above.
        num_pending = position - base_position
        base_fade, fades = pending_fades(state, num_pending, position, head, ages, LAYOUT)
        span = qkv + token * QKV_STRIDE, state, position
        query, key, value, beta, log_decay = _load_token(
            span, gates + token * 2 * HEADS, conv_weights, position, head, rows, dims,
            LAYOUT, QKV_STRIDE,
        )  # fmt: skip
        old_updates = tl.load(update_at + rows[None, :], rows[None, :] < LAYOUT.value_dim, 0.0)
        store_conv_inputs(
            span, target_state, _first_to_store(position, source, target, LAYOUT), position,
            job % JOBS, LAYOUT, QKV_STRIDE, CONV_ROWS, CONV_COLUMNS,
        )  # fmt: skip

        # Multiply the current matrix by the query and the key, without forming that matrix.
        query, key, overlap = _normalize(query, key)
        query_weights = fades * tl.sum(old_keys * query[None, :], 1, keep_dims=True)
        key_weights = fades * tl.sum(old_keys * key[None, :], 1, keep_dims=True)
        from_updates = tl.join(old_updates * query_weights, old_updates * key_weights)
        from_updates = tl.sum(tl.where(ages[:, :, None] < num_pending, from_updates, 0.0), 0)
        from_base = tl.join(tl.sum(matrix * query[None, :], 1), tl.sum(matrix * key[None, :], 1))
        by_query, by_key = tl.split((base_fade * from_base + from_updates) * tl.exp(log_decay))
        update = beta * (value - by_key)
        out_at = out + (token * HEADS + head) * LAYOUT.value_dim + rows
        tl.store(out_at, (by_query + update * overlap) * scale, rows < LAYOUT.value_dim)

        if target >= 0:
            store_update(
                target_state, update, key, log_decay, position, head, first_row, rows, dims, LAYOUT
            )
            if (num_pending == MAX_PENDING) | (target != source) | (position == 0):
                # Loading the matrix again frees its registers in all other steps.
                current = load_current(state, position, head, first_row, rows, dims, LAYOUT)
                store_base(
                    target_state, current, position, head, rows[:, None], dims[None, :], LAYOUT
                )


@triton.jit
def verify(
    qkv, gates, conv_weights, states, out, work_list, positions, hybrid_tables, scale,
    LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, JOBS: tl.constexpr, CONV_ROWS: tl.constexpr,
    CONV_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Advance spans of up to MAX_PENDING tokens, and leave all of their updates in the rings."""
    HEADS: tl.constexpr = LAYOUT.value_heads
    num_spans, first_position = _load_header(work_list, positions)
    for job in tl.range(tl.program_id(0), num_spans * JOBS, tl.num_programs(0), disable_licm=True):
        token, num_tokens, start, source, target = _load_span(
            work_list, job // JOBS, positions, first_position, hybrid_tables, BLOCK_SIZE
        )
        state = states + source * LAYOUT.size
        target_state = states + target * LAYOUT.size
        head = job % HEADS
        first_row = job % JOBS // HEADS * BLOCK_V
        rows = first_row + tl.arange(0, BLOCK_V)
        dims = tl.arange(0, BLOCK_K)
        # All tokens before the span are accepted, so their updates can join the matrix.
        matrix = load_current(state, start, head, first_row, rows, dims, LAYOUT)
        if target >= 0:
            store_base(target_state, matrix, start, head, rows[:, None], dims[None, :], LAYOUT)
        span = qkv + token * QKV_STRIDE, state, start
        store_conv_inputs(
            span, target_state, _first_to_store(start, source, target, LAYOUT),
            start + num_tokens - 1, job % JOBS, LAYOUT, QKV_STRIDE, CONV_ROWS, CONV_COLUMNS,
        )  # fmt: skip

        for index in range(num_tokens):
            query, key, value, beta, log_decay = _load_token(
                span, gates + (token + index) * 2 * HEADS, conv_weights, start + index, head, rows,
                dims, LAYOUT, QKV_STRIDE,
            )  # fmt: skip
            query, key, overlap = _normalize(query, key)
            matrix *= tl.exp(log_decay)
            update = beta * (value - tl.sum(matrix * key[None, :], 1))
            result = (tl.sum(matrix * query[None, :], 1) + update * overlap) * scale
            matrix += update[:, None] * key[None, :]
            out_at = out + ((token + index) * HEADS + head) * LAYOUT.value_dim + rows
            tl.store(out_at, result, rows < LAYOUT.value_dim)
            if target >= 0:
                store_update(
                    target_state, update, key, log_decay, start + index, head, first_row, rows,
                    dims, LAYOUT,
                )  # fmt: skip


@triton.jit
def _load_header(work_list, positions):
    """Return the number of spans, and the step's first position, which loads beside it."""
    first_position = tl.load(positions)
    # No position is negative. The comparison only keeps the compiler from delaying the load.
    return tl.where(first_position >= 0, tl.load(work_list), 0), first_position


@triton.jit
def _load_span(
    work_list, index, positions, first_position, hybrid_tables, BLOCK_SIZE: tl.constexpr
):
    """Return a span's first token, token count and position, and its source and target states."""
    entry = work_list + HEADER_WORDS + index * ENTRY_WORDS
    token = tl.load(entry)
    num_tokens = tl.load(entry + 1)
    table = hybrid_tables + tl.load(entry + 2)
    position = tl.load(positions + token, token > 0, first_position)
    # Where the host has guessed the position, its states save a dependent load.
    is_wrong = tl.load(entry + 3) != position
    last_position = position + num_tokens - 1
    source = tl.load(
        table + tl.maximum(position - 1, 0) // BLOCK_SIZE, is_wrong, tl.load(entry + 4)
    )
    target = tl.load(table + last_position // BLOCK_SIZE, is_wrong, tl.load(entry + 5))
    return token, num_tokens, position, tl.maximum(source, 0).to(tl.int64), target.to(tl.int64)


@triton.jit
def _load_token(
    span, gates, conv_weights, position, head, rows, dims,
    LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr,
):  # fmt: skip
    """Return a token's query, key and value after the convolution, its beta and its log decay."""
    beta = tl.load(gates + head)
    log_decay = tl.load(gates + LAYOUT.value_heads + head)
    at = tl.full([1], position, tl.int32)
    is_dim = dims < LAYOUT.key_dim
    is_row = rows < LAYOUT.value_dim
    query_at, key_at, value_at = head_columns(head, LAYOUT)
    query = convolve_at(span, conv_weights, at, query_at + dims, is_dim, LAYOUT, QKV_STRIDE)
    key = convolve_at(span, conv_weights, at, key_at + dims, is_dim, LAYOUT, QKV_STRIDE)
    value = convolve_at(span, conv_weights, at, value_at + rows, is_row, LAYOUT, QKV_STRIDE)
    return query, key, value, beta, log_decay


@triton.jit
def _first_to_store(position, source, target, LAYOUT: tl.constexpr):
    """Return the first position whose convolution input the target state, if any, lacks."""
    first = tl.where(target == source, position, position + 1 - LAYOUT.taps)
    return tl.where(target >= 0, first, position + MAX_PENDING)


@triton.jit
def _normalize(query, key):
    """Return both with length 1, and their dot product. One reduction needs the fewest barriers."""
    products = query * query, key * key, query * key
    query_square, key_square, overlap = tl.reduce(products, 0, _add_triples)
    query_scale = tl.rsqrt(query_square + EPSILON)
    key_scale = tl.rsqrt(key_square + EPSILON)
    return query * query_scale, key * key_scale, overlap * query_scale * key_scale


@triton.jit
def _add_triples(a, b, c, other_a, other_b, other_c):
    return a + other_a, b + other_b, c + other_c
