"""The delta rule's Triton kernels for short spans, whose positions only the device may know.

A job takes BLOCK_V rows of one head's matrix for one span. Programs take jobs in turns, because a
grid for the largest batch would be slow to find itself idle. chunked.py has the buffers' shapes.

Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl

from trtgen.kernels.delta.algebra import checked_log_decays, dot, invert_triangle, l2_normalize
from trtgen.kernels.delta.rings import (
    MAX_PENDING,
    apply_pending,
    convolve_at,
    head_columns,
    load_base,
    ring_slots,
    store_base,
    store_conv_inputs,
)

HEADER_WORDS = tl.constexpr(2)
ENTRY_WORDS = tl.constexpr(6)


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
    for job in range(tl.program_id(0), num_spans * JOBS, tl.num_programs(0)):
        token, _, position, source, target = _load_span(
            work_list, job // JOBS, positions, first_position, hybrid_tables, BLOCK_SIZE
        )
        state = states + source * LAYOUT.size
        head = job % HEADS
        first_row = job % JOBS // HEADS * BLOCK_V
        rows = first_row + tl.arange(0, BLOCK_V)
        dims = tl.arange(0, BLOCK_K)
        is_row = rows < LAYOUT.value_dim
        is_dim = dims < LAYOUT.key_dim
        matrix, base_position = load_base(
            state, position, head, first_row, rows[:, None], dims[None, :], LAYOUT
        )
        old_updates, old_keys, fades, base_fade = _load_pending(
            state, base_position, position, head, rows, dims, LAYOUT
        )
        beta = tl.load(gates + token * 2 * HEADS + head)
        log_decay = tl.load(gates + (token * 2 + 1) * HEADS + head)

        span = qkv + token * QKV_STRIDE, state, position
        at = tl.full([1], position, tl.int32)
        query_at, key_at, value_at = head_columns(head, LAYOUT)
        query = convolve_at(span, conv_weights, at, query_at + dims, is_dim, LAYOUT, QKV_STRIDE)
        key = convolve_at(span, conv_weights, at, key_at + dims, is_dim, LAYOUT, QKV_STRIDE)
        value = convolve_at(span, conv_weights, at, value_at + rows, is_row, LAYOUT, QKV_STRIDE)
        target_state = states + target * LAYOUT.size
        if target >= 0:
            first = tl.where(target == source, position, position + 1 - LAYOUT.taps)
            store_conv_inputs(
                span, target_state, first, position, job % JOBS,
                LAYOUT, QKV_STRIDE, CONV_ROWS, CONV_COLUMNS,
            )  # fmt: skip

        query = l2_normalize(query)
        key = l2_normalize(key)
        decay = tl.exp(log_decay)
        by_key = _multiply(matrix, base_fade, old_updates, old_keys, fades, key)
        by_query = _multiply(matrix, base_fade, old_updates, old_keys, fades, query)
        update = beta * (value - decay * by_key)
        result = (decay * by_query + update * tl.sum(query * key)) * scale
        tl.store(out + (token * HEADS + head) * LAYOUT.value_dim + rows, result, is_row)

        if target >= 0:
            update_at, key_at_slot, log_decay_at = ring_slots(target_state, position, head, LAYOUT)
            tl.store(update_at + rows, update, is_row)
            if _stores_key(head, first_row, LAYOUT):
                tl.store(key_at_slot + dims, key, is_dim)
            tl.store(log_decay_at, log_decay, first_row == 0)
            if (position - base_position == MAX_PENDING) | (target != source) | (position == 0):
                matrix = apply_pending(
                    matrix, state, base_position, position, head, rows[:, None], dims[None, :],
                    LAYOUT,
                )  # fmt: skip
                tl.debug_barrier()  # All threads have read the base before any overwrites it.
                store_base(
                    target_state, matrix, position, head, rows[:, None], dims[None, :], LAYOUT
                )


@triton.jit
def verify(
    qkv, gates, conv_weights, states, out, work_list, positions, hybrid_tables, scale,
    LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, JOBS: tl.constexpr, CONV_ROWS: tl.constexpr,
    CONV_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Advance spans of up to MAX_PENDING tokens, and leave all of their updates in the rings.

    A span is one chunk, as in chunked.py. Its queries and then its keys are the lanes of one tile.
    """
    HEADS: tl.constexpr = LAYOUT.value_heads
    num_spans, first_position = _load_header(work_list, positions)
    for job in range(tl.program_id(0), num_spans * JOBS, tl.num_programs(0)):
        token, num_tokens, position, source, target = _load_span(
            work_list, job // JOBS, positions, first_position, hybrid_tables, BLOCK_SIZE
        )
        state = states + source * LAYOUT.size
        target_state = states + target * LAYOUT.size
        head = job % HEADS
        first_row = job % JOBS // HEADS * BLOCK_V
        rows = first_row + tl.arange(0, BLOCK_V)
        dims = tl.arange(0, BLOCK_K)[None, :]
        matrix, base_position = load_base(
            state, position, head, first_row, rows[:, None], dims, LAYOUT
        )

        lanes = tl.arange(0, 2 * MAX_PENDING)
        lane_tokens = lanes % MAX_PENDING
        is_token = lane_tokens < num_tokens
        is_key = is_token & (lanes >= MAX_PENDING)
        is_dim = dims < LAYOUT.key_dim
        is_row = rows[None, :] < LAYOUT.value_dim
        gates_at = gates + (token + lane_tokens) * 2 * HEADS + head
        betas = tl.load(gates_at, is_key, 0.0)
        log_decays = tl.load(gates_at + HEADS, is_key, 0.0)
        span = qkv + token * QKV_STRIDE, state, position
        at = position + lane_tokens[:, None]
        query_at, key_at, value_at = head_columns(head, LAYOUT)
        columns = tl.where(lanes[:, None] < MAX_PENDING, query_at, key_at) + dims
        queries_and_keys = convolve_at(
            span, conv_weights, at, columns, is_token[:, None] & is_dim, LAYOUT, QKV_STRIDE
        )
        value_columns = tl.broadcast_to(value_at + rows[None, :], 2 * MAX_PENDING, BLOCK_V)
        values = convolve_at(
            span, conv_weights, at, value_columns, is_key[:, None] & is_row, LAYOUT, QKV_STRIDE
        )

        # The tokens before the span are accepted, so their updates can join the matrix.
        matrix = apply_pending(
            matrix, state, base_position, position, head, rows[:, None], dims, LAYOUT
        )
        queries_and_keys = l2_normalize(queries_and_keys)
        results, updates = _advance_lanes(matrix, queries_and_keys, values, betas, log_decays)
        out_at = out + ((token + lane_tokens[:, None]) * HEADS + head) * LAYOUT.value_dim
        is_query = lanes[:, None] < num_tokens
        tl.store(out_at + rows[None, :], results * scale, is_query & is_row)

        if target >= 0:
            tl.debug_barrier()  # All threads have read the base before any overwrites it.
            store_base(target_state, matrix, position, head, rows[:, None], dims, LAYOUT)
            update_at, key_at_slot, log_decay_at = ring_slots(target_state, at, head, LAYOUT)
            tl.store(update_at + rows[None, :], updates, is_key[:, None] & is_row)
            if _stores_key(head, first_row, LAYOUT):
                tl.store(key_at_slot + dims, queries_and_keys, is_key[:, None] & is_dim)
            if first_row == 0:
                tl.store(log_decay_at, log_decays[:, None], is_key[:, None])
            first = tl.where(target == source, position, position + 1 - LAYOUT.taps)
            store_conv_inputs(
                span, target_state, first, position + num_tokens - 1, job % JOBS,
                LAYOUT, QKV_STRIDE, CONV_ROWS, CONV_COLUMNS,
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
def _stores_key(head, first_row, LAYOUT: tl.constexpr):
    """Return whether this job is the first of those that share a key head."""
    return (head % (LAYOUT.value_heads // LAYOUT.key_heads) == 0) & (first_row == 0)


@triton.jit
def _load_pending(state, base_position, position, head, rows, dims, LAYOUT: tl.constexpr):
    """Return the pending updates and keys, and how far each of them and the matrix have decayed.

    The loads take the latest MAX_PENDING slots, so that they need not wait for the base position.
    """
    earlier = position - MAX_PENDING + tl.arange(0, MAX_PENDING)
    update_at, key_at, log_decay_at = ring_slots(state, earlier, head, LAYOUT)
    updates = tl.load(update_at[:, None] + rows[None, :], rows[None, :] < LAYOUT.value_dim, 0.0)
    keys = tl.load(key_at[:, None] + dims[None, :], dims[None, :] < LAYOUT.key_dim, 0.0)
    is_pending = earlier >= base_position
    log_decays = tl.where(is_pending, tl.load(log_decay_at), 0.0)
    later = tl.where(earlier[None, :] > earlier[:, None], log_decays[None, :], 0.0)
    updates = tl.where(is_pending[:, None], updates, 0.0)
    keys = tl.where(is_pending[:, None], keys, 0.0)
    return updates, keys, tl.exp(tl.sum(later, 1)), tl.exp(tl.sum(log_decays))


@triton.jit
def _multiply(matrix, base_fade, updates, keys, fades, vector):
    """Multiply a vector by the current matrix, without forming that from its pending updates."""
    weights = fades * tl.sum(keys * vector[None, :], 1)
    return base_fade * tl.sum(matrix * vector[None, :], 1) + tl.sum(updates * weights[:, None], 0)


@triton.jit
def _advance_lanes(matrix, queries_and_keys, values, betas, log_decays):
    """Return the results in the queries' lanes, and the updates in the keys' lanes."""
    lanes = tl.arange(0, 2 * MAX_PENDING)
    lane = lanes[:, None]
    other = lanes[None, :]
    checked = checked_log_decays(log_decays, queries_and_keys, values, betas)[None, :]
    is_key_so_far = (other >= MAX_PENDING) & (other <= MAX_PENDING + lane % MAX_PENDING)
    decay_sums = tl.sum(tl.where(is_key_so_far, checked, 0.0), 1)
    is_finite = decay_sums[:, None] < float("inf")

    # Three TF32 matmuls are nearly as exact as FP32, and run on the tensor cores.
    from_matrix = tl.dot(queries_and_keys, tl.trans(matrix), input_precision="tf32x3")
    from_matrix *= tl.exp(decay_sums)[:, None]
    overlaps = tl.dot(queries_and_keys, tl.trans(queries_and_keys), input_precision="tf32x3")
    overlaps *= tl.exp(decay_sums[:, None] - decay_sums[None, :])
    below = tl.where(is_key_so_far & (other < lane) & is_finite, overlaps * betas[:, None], 0.0)
    errors = betas[:, None] * (values - from_matrix)
    errors = tl.where((lane >= MAX_PENDING) & is_finite, errors, 0.0)
    updates = dot(invert_triangle(below, MAX_PENDING, tl.float32), errors)
    results = dot(tl.where(is_key_so_far, overlaps, 0.0), updates, from_matrix)
    return results, tl.where(is_finite, updates, float("nan"))
