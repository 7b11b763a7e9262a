"""The Triton kernels for the delta rule. reference.py computes the same, and chunks.py plans them.

A chunk is a span's tokens among CHUNK positions that start at a multiple of CHUNK. With S as the
matrix before it, G as the running sum of its log decays, and D[i, j] = exp(G[i] - G[j]) for i >= j:

    T   = inverse(I + below_the_diagonal(strength * D * K K'))    `solve`
    P   = D * Q K'
    U   = T (strength * (V - exp(G) * K S'))                      `scan`
    out = exp(G) * Q S' + P U
    S   = exp(G[-1]) * S + (exp(G[-1] - G) * U)' K

    qkv          [tokens, STRIDE], whose rows start with the CHANNELS
    convolved    [tokens, CHANNELS]: Q, K and V
    triangles    [tokens, HEADS, 2, CHUNK]: the rows of T, in FP16 even among BF16, and of P
    sums         [tokens, HEADS]: G
    states       [blocks, STATE]: [HEADS, VALUE_DIM, KEY_DIM], and then a ring [TAPS, CHANNELS]

Programs take jobs in turns, as a grid for the largest batch would be slow to find itself idle.
Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl

EPSILON = tl.constexpr(1e-6)
FORGOTTEN = tl.constexpr(-30.0)  # a lower log decay would only cost G its precision
HEADER, WORDS = tl.constexpr(2), tl.constexpr(6)


@triton.jit
def decode(
    qkv, gates, weights, states, out, chunks, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr, STATE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, ROWS: tl.constexpr, JOBS: tl.constexpr, RING: tl.constexpr,
    KEPT: tl.constexpr,
):  # fmt: skip
    """For spans of one token. A job is ROWS rows of a head's matrix.

    The token's inputs replace the one row of the ring that no job needs.
    """
    for job in range(tl.program_id(0), tl.load(chunks) * JOBS, tl.num_programs(0)):
        token, start, _, source, _, target = _chunk(chunks, job // JOBS)
        head, rows = job % HEADS, job % JOBS // HEADS * ROWS + tl.arange(0, ROWS)
        dims, position = tl.arange(0, KEY_WIDTH), tl.full([1], start, tl.int32)
        real, inside = rows < VALUE_DIM, dims < KEY_DIM
        place = (head * VALUE_DIM + rows[:, None]) * KEY_DIM + dims[None, :]
        mask = real[:, None] & inside[None, :]
        matrix = tl.load(states + source * STATE + place, mask & (position > 0)[:, None], 0.0)
        strength = tl.load(gates + token * 2 * HEADS + head)
        decay = tl.load(gates + (token * 2 + 1) * HEADS + head)

        own, rings = qkv + token * STRIDE, states + (STATE - TAPS * CHANNELS)
        span = own, rings + source * STATE, start
        query, key, value = _columns(head, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM)
        q = _convolved(span, weights, position, query + dims, inside, TAPS, CHANNELS, STRIDE)
        k = _convolved(span, weights, position, key + dims, inside, TAPS, CHANNELS, STRIDE)
        v = _convolved(span, weights, position, value + rows, real, TAPS, CHANNELS, STRIDE)
        if target >= 0:
            ring = rings + target * STATE
            _keep(span, ring, start, job % JOBS, TAPS, CHANNELS, STRIDE, RING, KEPT)

        q, k, matrix = _unit(q)[None, :], _unit(k)[None, :], matrix * tl.exp(decay)
        matrix += (strength * (v - tl.sum(matrix * k, 1)))[:, None] * k
        tl.debug_barrier()  # several warps load each item of a tiny matrix
        if target >= 0:
            tl.store(states + target * STATE + place, matrix, mask)
        result = tl.sum(matrix * q, 1) * scale
        tl.store(out + (token * HEADS + head) * VALUE_DIM + rows, result, real)


@triton.jit
def convolve(
    qkv, weights, states, convolved, chunks,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, STATE: tl.constexpr, CHUNK: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, JOBS: tl.constexpr,
):  # fmt: skip
    """A job is ROWS tokens of a chunk, in one head of the queries, keys or values."""
    ALL_HEADS: tl.constexpr = JOBS * ROWS // CHUNK
    for job in range(tl.program_id(0), tl.load(chunks) * JOBS, tl.num_programs(0)):
        token, start, end, source, first, _ = _chunk(chunks, job // JOBS)
        head, dims = job % ALL_HEADS, tl.arange(0, WIDTH)[None, :]
        positions = first + job % JOBS // ALL_HEADS * ROWS + tl.arange(0, ROWS)[:, None]
        before = tl.minimum(head, 2 * KEY_HEADS)
        columns = before * KEY_DIM + (head - before) * VALUE_DIM + dims
        columns = tl.broadcast_to(columns, ROWS, WIDTH)  # so threads need not exchange weights
        is_value = head >= 2 * KEY_HEADS
        real = (positions >= start) & (positions < end)
        real &= dims < tl.where(is_value, VALUE_DIM, KEY_DIM)
        span = qkv + token * STRIDE, states + source * STATE + (STATE - TAPS * CHANNELS), start
        x = _convolved(span, weights, positions, columns, real, TAPS, CHANNELS, STRIDE)
        x = tl.where(is_value, x, _unit(x)).to(convolved.dtype.element_ty)
        tl.store(convolved + (token + positions - start) * CHANNELS + columns, x, real)


@triton.jit
def solve(
    qkv, gates, states, convolved, triangles, sums, chunks,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr, STATE: tl.constexpr,
    CHUNK: tl.constexpr, KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr, RING: tl.constexpr,
    KEPT: tl.constexpr,
):  # fmt: skip
    """A job is a head of a chunk. It also writes the rings, now that `convolve` has read them."""
    dtype: tl.constexpr = convolved.dtype.element_ty
    for job in range(tl.program_id(0), tl.load(chunks) * HEADS, tl.num_programs(0)):
        token, start, end, source, first, target = _chunk(chunks, job // HEADS)
        head, n = job % HEADS, tl.arange(0, CHUNK)
        tokens, real = token + first + n - start, (first + n >= start) & (first + n < end)
        query, key, value = _columns(head, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM)
        q = _rows(convolved + query, tokens * CHANNELS, real, KEY_DIM, KEY_WIDTH)
        k = _rows(convolved + key, tokens * CHANNELS, real, KEY_DIM, KEY_WIDTH)
        v = _rows(convolved + value, tokens * CHANNELS, real, VALUE_DIM, WIDTH)
        strength = tl.load(gates + tokens * 2 * HEADS + head, real, 0.0)
        decay = tl.load(gates + (tokens * 2 + 1) * HEADS + head, real, 0.0)

        # G is NaN from a token that is not finite on, and such rows stay out of the products.
        fault = tl.sum(k.to(tl.float32) * 0, 1) + tl.sum(v.to(tl.float32) * 0, 1) + strength * 0
        g = tl.cumsum(tl.where(decay < FORGOTTEN, FORGOTTEN, decay) + fault, 0)
        tl.store(sums + tokens * HEADS + head, g, real)
        i, j, sound = n[:, None], n[None, :], g < float("inf")
        fades = tl.exp(g[:, None] - g[None, :])
        at = triangles + (tokens[:, None] * HEADS + head) * 2 * CHUNK + j
        p = tl.where(i >= j, _dot(q, tl.trans(k)) * fades, 0.0)
        tl.store(at + CHUNK, p.to(dtype), real[:, None])
        overlaps = _dot(k, tl.trans(k)) * fades * strength[:, None]
        t = _inverse(tl.where((i > j) & sound[:, None], overlaps, 0.0), CHUNK, dtype)
        tl.store(at, t.to(dtype, bitcast=True), real[:, None])

        if target >= 0:
            rings, last = states + (STATE - TAPS * CHANNELS), tl.minimum(first + CHUNK, end) - 1
            span = qkv + token * STRIDE, rings + source * STATE, start
            _keep(span, rings + target * STATE, last, head, TAPS, CHANNELS, STRIDE, RING, KEPT)


@triton.jit
def scan(
    gates, states, convolved, triangles, sums, out, chunks, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr, STATE: tl.constexpr, CHUNK: tl.constexpr, KEY_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, JOBS: tl.constexpr,
):  # fmt: skip
    """A job takes ROWS rows of a head's matrix through a span's chunks. It holds them as S'."""
    dtype: tl.constexpr = convolved.dtype.element_ty
    for job in range(tl.program_id(0), tl.load(chunks + 1) * JOBS, tl.num_programs(0)):
        opening = tl.load(chunks + HEADER + tl.load(chunks) * WORDS + job // JOBS)
        token, start, end, source, begin, _ = _chunk(chunks, opening)
        head, rows = job % HEADS, job % JOBS // HEADS * ROWS + tl.arange(0, ROWS)[None, :]
        dims = tl.arange(0, KEY_WIDTH)[:, None]
        place = (head * VALUE_DIM + rows) * KEY_DIM + dims
        inside = (rows < VALUE_DIM) & (dims < KEY_DIM)
        matrix = tl.zeros([KEY_WIDTH, ROWS], tl.float32)
        if start > 0:
            matrix = tl.load(states + source * STATE + place, inside, 0.0)
        query, key, value = _columns(head, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM)
        for first in range(begin, end, CHUNK):
            target = _chunk(chunks, opening + (first - begin) // CHUNK)[5]
            positions = first + tl.arange(0, CHUNK)
            tokens, real = token + positions - start, (positions >= start) & (positions < end)
            own, wanted = tokens * HEADS + head, real[:, None] & (rows < VALUE_DIM)
            q = _rows(convolved + query, tokens * CHANNELS, real, KEY_DIM, KEY_WIDTH)
            k = _rows(convolved + key, tokens * CHANNELS, real, KEY_DIM, KEY_WIDTH)
            v = tl.load(convolved + value + tokens[:, None] * CHANNELS + rows, wanted, 0.0)
            t = _rows(triangles, own * 2 * CHUNK, real, CHUNK, CHUNK)
            p = _rows(triangles + CHUNK, own * 2 * CHUNK, real, CHUNK, CHUNK)
            g = tl.load(sums + own, real, 0.0)[:, None]
            strength = tl.load(gates + own + tokens * HEADS, real, 0.0)[:, None]
            last = token + tl.minimum(first + CHUNK, end) - 1 - start
            whole = tl.load(sums + last * HEADS + head)

            old, fades = matrix.to(dtype), tl.exp(g)
            by_query, by_key = _dot(q, old), _dot(k, old)
            surprise = strength * (v.to(tl.float32) - fades * by_key)
            surprise = tl.where(g < float("inf"), surprise, 0.0)
            if dtype == tl.bfloat16:
                u = tl.dot(t.to(tl.float16, bitcast=True).to(tl.float32), surprise)  # in TF32
            else:
                u = _dot(t, surprise.to(dtype))
            result = _dot(p, u.to(dtype), fades * by_query) * scale
            matrix = _dot(tl.trans(k), (u * tl.exp(whole - g)).to(dtype), matrix * tl.exp(whole))
            tl.store(out + own[:, None] * VALUE_DIM + rows, result, wanted)
            if target >= 0:
                tl.store(states + target * STATE + place, matrix, inside)


@triton.jit
def _chunk(chunks, index):
    at = chunks + HEADER + index * WORDS
    source, target = tl.load(at + 3).to(tl.int64), tl.load(at + 5).to(tl.int64)
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), source, tl.load(at + 4), target


@triton.jit
def _columns(
    head, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """Where a value head's query, key and value start among the channels."""
    query = head // (HEADS // KEY_HEADS) * KEY_DIM
    return query, query + KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM


@triton.jit
def _rows(array, offsets, real, DIM: tl.constexpr, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(array + offsets[:, None] + dims, real[:, None] & (dims < DIM), 0.0)


@triton.jit
def _inputs(
    span, positions, columns, mask, TAPS: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr
):
    """The convolution's inputs: the span's own, those in its ring, or zeros before the sequence."""
    own, ring, start = span
    new = tl.load(own + (positions - start) * STRIDE + columns, mask & (positions >= start), 0.0)
    mask &= (positions < start) & (positions >= 0)
    return new.to(tl.float32) + tl.load(ring + positions % TAPS * CHANNELS + columns, mask, 0.0)


@triton.jit
def _convolved(
    span, weights, positions, columns, mask,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    x = 0.0
    for tap in tl.static_range(TAPS):
        weight = tl.load(weights + tap * CHANNELS + columns, columns < CHANNELS, 0.0)
        inputs = _inputs(span, positions + (tap + 1 - TAPS), columns, mask, TAPS, CHANNELS, STRIDE)
        x += weight.to(tl.float32) * inputs
    return x * tl.sigmoid(x)


@triton.jit
def _keep(
    span, ring, last, part, TAPS: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr,
    RING: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    """Write KEPT channels of the ring after the position `last`. An input never changes its row."""
    ago, columns = tl.arange(0, RING)[:, None], part * KEPT + tl.arange(0, KEPT)[None, :]
    mask = (ago < TAPS) & (columns < CHANNELS)
    inputs = _inputs(span, last - ago, columns, mask, TAPS, CHANNELS, STRIDE)
    tl.store(ring + (last - ago + TAPS) % TAPS * CHANNELS + columns, inputs, mask)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + EPSILON)


@triton.jit
def _dot(a, b, onto=None):
    return tl.dot(a, b, onto, input_precision="ieee")


@triton.jit
def _inverse(below, CHUNK: tl.constexpr, dtype: tl.constexpr):
    """Of I + `below`, by joining the inverses of blocks on the diagonal in pairs.

    No factor exceeds 1, so FP16 serves both 16-bit dtypes. A series in the powers of `below` would
    take as few products, but when a token repeats, its terms reach 1e17 before they cancel.
    """
    narrow: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    negated, size = (-below).to(narrow), 2  # rounded once, or a chunk's errors could add up
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, negated.to(tl.float32), 0.0))
    while size < CHUNK:
        corners = tl.where((apart >= size) & (apart < 2 * size), negated, 0.0).to(narrow)
        blocks = inverse.to(narrow)
        inverse = _dot(_dot(blocks, corners).to(narrow), blocks, inverse)
        size *= 2
    return inverse.to(narrow)
