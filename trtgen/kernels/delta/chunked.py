"""The delta rule's Triton kernels for prompts. planner.py plans them, and reference.py agrees.

A chunk is a span's tokens among CHUNK positions that start at a multiple of CHUNK. With S as the
matrix before it, G as the running sum of its log decays, and D[i, j] = exp(G[i] - G[j]) for i >= j:

    T   = inverse(I + below_the_diagonal(beta * D * K K'))    `solve`
    P   = D * Q K'
    U   = T (beta * (V - exp(G) * K S'))                      `scan`
    out = exp(G) * Q S' + P U
    S   = exp(G[-1]) * S + (exp(G[-1] - G) * U)' K

    qkv          [tokens, QKV_STRIDE], whose rows start with the convolution's input channels
    gates        [tokens, 2, value_heads]: the betas, and then the log decays
    convolved    [tokens, channels]: Q, K and V
    triangles    [tokens, value_heads, 2, CHUNK]: the rows of T, in FP16 even among BF16, and of P
    decay_sums   [tokens, value_heads]: G
    states       [blocks, LAYOUT.size]

Programs take jobs in turns. Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl

from trtgen.kernels.delta.decoding import ENTRY_WORDS, EPSILON, HEADER_WORDS
from trtgen.kernels.delta.rings import (
    convolve_at,
    head_columns,
    load_current,
    store_base,
    store_conv_inputs,
)

# Lower values forget no more, and only make their sums less precise.
MIN_LOG_DECAY = tl.constexpr(-30.0)


@triton.jit
def convolve(
    qkv, conv_weights, states, convolved, work_list,
    LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr, CHUNK: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr, JOBS: tl.constexpr,
):  # fmt: skip
    """Compute Q, K and V. A job is BLOCK_T tokens of a chunk, in one head of one of the three."""
    ALL_HEADS: tl.constexpr = 2 * LAYOUT.key_heads + LAYOUT.value_heads
    for job in range(tl.program_id(0), tl.load(work_list) * JOBS, tl.num_programs(0)):
        token, start, end, source, chunk_start, _ = _load_chunk(work_list, job // JOBS)
        head = job % ALL_HEADS
        dims = tl.arange(0, BLOCK_D)[None, :]
        positions = chunk_start + job % JOBS // ALL_HEADS * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
        key_heads_before = tl.minimum(head, 2 * LAYOUT.key_heads)
        value_heads_before = head - key_heads_before
        columns = key_heads_before * LAYOUT.key_dim + value_heads_before * LAYOUT.value_dim + dims
        # With the tile's full shape, each thread loads its own weights and need not exchange them.
        columns = tl.broadcast_to(columns, BLOCK_T, BLOCK_D)
        is_value = head >= 2 * LAYOUT.key_heads
        mask = (positions >= start) & (positions < end)
        mask &= dims < tl.where(is_value, LAYOUT.value_dim, LAYOUT.key_dim)
        span = qkv + token * QKV_STRIDE, states + source * LAYOUT.size, start
        x = convolve_at(span, conv_weights, positions, columns, mask, LAYOUT, QKV_STRIDE)
        normalized = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + EPSILON)
        x = tl.where(is_value, x, normalized).to(convolved.dtype.element_ty)
        tl.store(convolved + (token + positions - start) * LAYOUT.channels + columns, x, mask)


@triton.jit
def solve(
    qkv, gates, states, convolved, triangles, decay_sums, work_list,
    LAYOUT: tl.constexpr, QKV_STRIDE: tl.constexpr, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr, CONV_ROWS: tl.constexpr, CONV_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Compute G, T and P. A job is one head of a chunk.

    It also stores the convolution's latest inputs, now that `convolve` has read the earlier ones.
    """
    HEADS: tl.constexpr = LAYOUT.value_heads
    dtype: tl.constexpr = convolved.dtype.element_ty
    for job in range(tl.program_id(0), tl.load(work_list) * HEADS, tl.num_programs(0)):
        token, start, end, source, chunk_start, target = _load_chunk(work_list, job // HEADS)
        head = job % HEADS
        indices = tl.arange(0, CHUNK)
        positions = chunk_start + indices
        tokens = token + positions - start
        in_span = (positions >= start) & (positions < end)
        query_at, key_at, value_at = head_columns(head, LAYOUT)
        offsets = tokens * LAYOUT.channels
        queries = _load_rows(convolved + query_at, offsets, in_span, LAYOUT.key_dim, BLOCK_K)
        keys = _load_rows(convolved + key_at, offsets, in_span, LAYOUT.key_dim, BLOCK_K)
        values = _load_rows(convolved + value_at, offsets, in_span, LAYOUT.value_dim, BLOCK_D)
        betas = tl.load(gates + tokens * 2 * HEADS + head, in_span, 0.0)
        log_decays = tl.load(gates + (tokens * 2 + 1) * HEADS + head, in_span, 0.0)

        sums = tl.cumsum(_checked_log_decays(log_decays, keys, values, betas), 0)
        tl.store(decay_sums + tokens * HEADS + head, sums, in_span)
        row = indices[:, None]
        column = indices[None, :]
        fades = tl.exp(sums[:, None] - sums[None, :])
        triangle_at = triangles + (tokens[:, None] * HEADS + head) * 2 * CHUNK + column
        scores = tl.where(row >= column, _dot(queries, tl.trans(keys)) * fades, 0.0)
        tl.store(triangle_at + CHUNK, scores.to(dtype), in_span[:, None])
        overlaps = _dot(keys, tl.trans(keys)) * fades * betas[:, None]
        is_finite = sums[:, None] < float("inf")
        inverse = _invert_triangle(tl.where((row > column) & is_finite, overlaps, 0.0), dtype)
        tl.store(triangle_at, inverse.to(dtype, bitcast=True), in_span[:, None])

        if target >= 0:
            last = tl.minimum(chunk_start + CHUNK, end) - 1
            span = qkv + token * QKV_STRIDE, states + source * LAYOUT.size, start
            store_conv_inputs(
                span, states + target * LAYOUT.size, last + 1 - LAYOUT.taps, last, head,
                LAYOUT, QKV_STRIDE, CONV_ROWS, CONV_COLUMNS,
            )  # fmt: skip


@triton.jit
def scan(
    gates, states, convolved, triangles, decay_sums, out, work_list, scale,
    LAYOUT: tl.constexpr, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    JOBS: tl.constexpr,
):  # fmt: skip
    """Carry the state through a span's chunks. A job holds BLOCK_V rows of a head's S, as S'."""
    HEADS: tl.constexpr = LAYOUT.value_heads
    dtype: tl.constexpr = convolved.dtype.element_ty
    for job in range(tl.program_id(0), tl.load(work_list + 1) * JOBS, tl.num_programs(0)):
        first_chunks = work_list + HEADER_WORDS + tl.load(work_list) * ENTRY_WORDS
        first_chunk = tl.load(first_chunks + job // JOBS)
        token, start, end, source, begin, _ = _load_chunk(work_list, first_chunk)
        head = job % HEADS
        first_row = job % JOBS // HEADS * BLOCK_V
        rows = first_row + tl.arange(0, BLOCK_V)
        dims = tl.arange(0, BLOCK_K)
        state = states + source * LAYOUT.size
        matrix = tl.trans(load_current(state, start, head, first_row, rows, dims, LAYOUT))
        rows = rows[None, :]
        dims = dims[:, None]

        query_at, key_at, value_at = head_columns(head, LAYOUT)
        for chunk_start in range(begin, end, CHUNK):
            target = _load_chunk(work_list, first_chunk + (chunk_start - begin) // CHUNK)[5]
            chunk_end = tl.minimum(chunk_start + CHUNK, end)
            positions = chunk_start + tl.arange(0, CHUNK)
            tokens = token + positions - start
            in_span = (positions >= start) & (positions < end)
            mask = in_span[:, None] & (rows < LAYOUT.value_dim)
            offsets = tokens * LAYOUT.channels
            queries = _load_rows(convolved + query_at, offsets, in_span, LAYOUT.key_dim, BLOCK_K)
            keys = _load_rows(convolved + key_at, offsets, in_span, LAYOUT.key_dim, BLOCK_K)
            values = tl.load(convolved + value_at + offsets[:, None] + rows, mask, 0.0)
            token_heads = tokens * HEADS + head
            inverse = _load_rows(triangles, token_heads * 2 * CHUNK, in_span, CHUNK, CHUNK)
            scores = _load_rows(triangles + CHUNK, token_heads * 2 * CHUNK, in_span, CHUNK, CHUNK)
            sums = tl.load(decay_sums + token_heads, in_span, 0.0)[:, None]
            betas = tl.load(gates + tokens * 2 * HEADS + head, in_span, 0.0)[:, None]
            last_sum = tl.load(decay_sums + (token + chunk_end - 1 - start) * HEADS + head)

            rounded = matrix.to(dtype)
            fades = tl.exp(sums)
            by_queries = _dot(queries, rounded)
            errors = betas * (values.to(tl.float32) - fades * _dot(keys, rounded))
            errors = tl.where(sums < float("inf"), errors, 0.0)
            if dtype == tl.bfloat16:
                # TF32 keeps the precision of the inverse, and the range of BF16.
                updates = tl.dot(inverse.to(tl.float16, bitcast=True).to(tl.float32), errors)
            else:
                updates = _dot(inverse, errors.to(dtype))
            results = _dot(scores, updates.to(dtype), fades * by_queries) * scale
            faded_updates = (updates * tl.exp(last_sum - sums)).to(dtype)
            matrix = _dot(tl.trans(keys), faded_updates, matrix * tl.exp(last_sum))
            tl.store(out + token_heads[:, None] * LAYOUT.value_dim + rows, results, mask)
            if target >= 0:
                target_state = states + target * LAYOUT.size
                store_base(target_state, matrix, chunk_end, head, rows, dims, LAYOUT)


@triton.jit
def _load_chunk(work_list, index):
    """Return the words of a chunk's entry, which planner.py describes."""
    entry = work_list + HEADER_WORDS + index * ENTRY_WORDS
    source = tl.load(entry + 3).to(tl.int64)
    target = tl.load(entry + 5).to(tl.int64)
    return (
        tl.load(entry),
        tl.load(entry + 1),
        tl.load(entry + 2),
        source,
        tl.load(entry + 4),
        target,
    )


@triton.jit
def _load_rows(array, offsets, is_row, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(array + offsets[:, None] + columns, is_row[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def _dot(a, b, accumulator=None):
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def _checked_log_decays(log_decays, keys, values, betas):
    """Clamp the tokens' log decays, and make them NaN for tokens whose inputs are not finite.

    Their running sum then marks the tokens that must stay out of matmuls, where 0 * NaN would
    reach earlier tokens too.
    """
    zero_or_nan = tl.sum(keys.to(tl.float32) * 0, 1) + tl.sum(values.to(tl.float32) * 0, 1)
    clamped = tl.where(log_decays < MIN_LOG_DECAY, MIN_LOG_DECAY, log_decays)
    return clamped + zero_or_nan + betas * 0


@triton.jit
def _invert_triangle(below, dtype: tl.constexpr):
    """Invert I + `below`, which is zero except below its diagonal.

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
    while size < below.shape[0]:
        corners = tl.where((distance >= size) & (distance < 2 * size), negated, 0.0).to(narrow)
        blocks = inverse.to(narrow)
        inverse = _dot(_dot(blocks, corners).to(narrow), blocks, inverse)
        size *= 2
    return inverse.to(narrow)
