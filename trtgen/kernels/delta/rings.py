"""Triton functions that read and write a recurrent state. state.py has the layout.

`rows` index a head's value dimension and `dims` its key dimension. For `load_base` and
`store_base` they broadcast to the shape of the matrix, and elsewhere they are vectors. A `span` is
a tuple: its first row of `qkv`, its source state, and its first position.
"""

import triton
import triton.language as tl

from trtgen.kernels.delta import state as constants

MAX_PENDING = tl.constexpr(constants.MAX_PENDING)
RING_SLOTS = tl.constexpr(constants.RING_SLOTS)


@triton.jit
def head_columns(head, LAYOUT: tl.constexpr):
    """Return the channels at which a value head's query, key and value start."""
    ALL_KEYS: tl.constexpr = LAYOUT.key_heads * LAYOUT.key_dim
    query = head // (LAYOUT.value_heads // LAYOUT.key_heads) * LAYOUT.key_dim
    return query, ALL_KEYS + query, 2 * ALL_KEYS + head * LAYOUT.value_dim


@triton.jit
def load_base(state, position, head, first_row, rows, dims, LAYOUT: tl.constexpr):
    """Load rows of a head's matrix, and their base position. Both are zero at position 0."""
    head_row = head * LAYOUT.value_dim
    num_rows = tl.where(position > 0, LAYOUT.value_dim, 0)
    mask = (rows < num_rows) & (dims < LAYOUT.key_dim)
    matrix = tl.load(state + (head_row + rows) * LAYOUT.key_dim + dims, mask, 0.0)
    base_position = tl.load(state + LAYOUT.base_positions + head_row + first_row, position > 0, 0.0)
    return matrix, base_position.to(tl.int32)


@triton.jit
def store_base(state, matrix, position, head, rows, dims, LAYOUT: tl.constexpr):
    """Store rows of a head's matrix, which has the updates of all positions below `position`."""
    state_rows = head * LAYOUT.value_dim + rows
    is_row = rows < LAYOUT.value_dim
    tl.store(state + state_rows * LAYOUT.key_dim + dims, matrix, is_row & (dims < LAYOUT.key_dim))
    tl.store(state + LAYOUT.base_positions + state_rows, position.to(tl.float32), is_row)


@triton.jit
def ring_slots(state, positions, head, LAYOUT: tl.constexpr):
    """Return pointers to a head's updates, keys and log decays at these positions."""
    slots = positions & (RING_SLOTS - 1)
    key_head = head // (LAYOUT.value_heads // LAYOUT.key_heads)
    updates = state + LAYOUT.updates + (slots * LAYOUT.value_heads + head) * LAYOUT.value_dim
    keys = state + LAYOUT.keys + (slots * LAYOUT.key_heads + key_head) * LAYOUT.key_dim
    log_decays = state + LAYOUT.log_decays + slots * LAYOUT.value_heads + head
    return updates, keys, log_decays


@triton.jit
def pending_fades(state, num_pending, position, head, ages, LAYOUT: tl.constexpr):
    """Return how far the matrix has decayed since its base position, and the updates of `ages`.

    The update of the position just before `position` has the age 0.
    """
    since_base = 0.0
    since_update = tl.zeros(ages.shape, tl.float32)
    for age in tl.static_range(MAX_PENDING):
        log_decay = tl.load(ring_slots(state, position - 1 - age, head, LAYOUT)[2])
        log_decay = tl.where(age < num_pending, log_decay, 0.0)
        since_base += log_decay
        since_update += tl.where(age < ages, log_decay, 0.0)
    return tl.exp(since_base), tl.exp(since_update)


@triton.jit
def load_current(state, position, head, first_row, rows, dims, LAYOUT: tl.constexpr):
    """Load rows of a head's matrix as they are at `position`, with their pending updates.

    Afterwards, any thread may overwrite those rows and their base position.
    """
    dims = dims[None, :]
    matrix, base_position = load_base(state, position, head, first_row, rows[:, None], dims, LAYOUT)
    rows = rows[None, :]
    ages = tl.arange(0, RING_SLOTS)[:, None]
    num_pending = position - base_position
    is_pending = ages < num_pending
    update_at, key_at, _ = ring_slots(state, position - 1 - ages, head, LAYOUT)
    updates = tl.load(update_at + rows, is_pending & (rows < LAYOUT.value_dim), 0.0)
    keys = tl.load(key_at + dims, is_pending & (dims < LAYOUT.key_dim), 0.0)
    base_fade, fades = pending_fades(state, num_pending, position, head, ages, LAYOUT)
    # Three TF32 matmuls are nearly as exact as one in FP32, and run on the tensor cores.
    added = tl.dot(tl.trans(updates * fades), keys, input_precision="tf32x3")
    tl.debug_barrier()
    return matrix * base_fade + added


@triton.jit
def store_update(
    state, update, key, log_decay, position, head, first_row, rows, dims, LAYOUT: tl.constexpr
):
    """Put a token's update into the rings. Of the jobs that share a key or decay, one stores it."""
    update_at, key_at, log_decay_at = ring_slots(state, position, head, LAYOUT)
    tl.store(update_at + rows, update, rows < LAYOUT.value_dim)
    if first_row == 0:
        tl.store(log_decay_at, log_decay)
        if head % (LAYOUT.value_heads // LAYOUT.key_heads) == 0:
            tl.store(key_at + dims, key, dims < LAYOUT.key_dim)


@triton.jit
def convolve_at(
    span, conv_weights, positions, columns, mask, LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr
):
    """Return the short causal convolution, after its SiLU, for some positions and channels."""
    TAPS: tl.constexpr = LAYOUT.taps
    x = 0.0
    for tap in tl.static_range(TAPS):
        weight_at = conv_weights + tap * LAYOUT.channels + columns
        weight = tl.load(weight_at, columns < LAYOUT.channels, 0.0).to(tl.float32)
        tap_positions = positions + (tap + 1 - TAPS)
        x += weight * _load_conv_inputs(span, tap_positions, columns, mask, LAYOUT, QKV_STRIDE)
    return x * tl.sigmoid(x)


@triton.jit
def store_conv_inputs(
    span, state, first, last, job, LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr,
    CONV_ROWS: tl.constexpr, CONV_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Store one job's channels of the convolution's inputs, from position `first` to `last`."""
    positions = last - tl.arange(0, CONV_ROWS)[:, None]
    columns = job * CONV_COLUMNS + tl.arange(0, CONV_COLUMNS)[None, :]
    mask = (positions >= tl.maximum(first, 0)) & (columns < LAYOUT.channels)
    inputs = _load_conv_inputs(span, positions, columns, mask, LAYOUT, QKV_STRIDE)
    tl.store(_conv_slots(state, positions, LAYOUT) + columns, inputs, mask)


@triton.jit
def _load_conv_inputs(
    span, positions, columns, mask, LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr
):
    """Load inputs from the span's own tokens or from its state. Before position 0 lie zeros."""
    qkv, state, start = span
    is_new = mask & (positions >= start)
    new = tl.load(qkv + (positions - start) * QKV_STRIDE + columns, is_new, 0.0)
    is_stored = mask & (positions < start) & (positions >= 0)
    stored = tl.load(_conv_slots(state, positions, LAYOUT) + columns, is_stored, 0.0)
    return new.to(tl.float32) + stored


@triton.jit
def _conv_slots(state, positions, LAYOUT: tl.constexpr):
    return state + LAYOUT.conv_inputs + positions % LAYOUT.conv_slots * LAYOUT.channels
