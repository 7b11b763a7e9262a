"""The Triton kernels for attention. reference.py computes the same, and tiles.py plans the work.

A program takes one KV head of one tile: a few tokens of a sequence, against a part of its keys.
The rows of its products are those tokens times the query heads that share the KV head.

    qkv              [tokens, STRIDE], whose rows start with [HEADS + 2 * KV_HEADS, DIM]
    queries, out     [tokens, HEADS, DIM]
    keys, values     [blocks, KV_HEADS, BLOCK, DIM]
    angles           [positions, ROTARY]: cosines, and then sines

With SHARED, an earlier layer has written the keys and values, and `qkv` has none.

Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # the best score of a row that has seen no key


@triton.jit
def decode(
    qkv, out, keys, values, angles, sinks, tiles, tables, partials, arrivals, scale, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
    CAP: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, MERGED: tl.constexpr, STRIDE: tl.constexpr,
    SHARED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    """For sequences with one new token. It also rotates that token, and writes it to the cache."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    head, position, count, token, table, angle, part, parts, partial = _tile(tiles, KV_HEADS)
    if count > 0:
        rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
        real, inside = rows < GROUP, dims < DIM
        own = qkv + token * STRIDE
        angles += angle * ROTARY
        place = _places(tables + table, position, head, True, KV_HEADS, BLOCK) * DIM + dims
        q = _rotated(own + (head * GROUP + rows) * DIM, angles, dims, real & inside, ROTARY)
        best, total = _opening(sinks, head, part, GROUP, ROWS, SINKS)
        if SHARED:
            mixed, end = tl.zeros([ROWS, WIDTH], tl.float32), position + 1
        else:  # the new token comes from registers, so no load waits for a store
            own += (HEADS + head) * DIM
            k, v = _key_and_value(own, angles, dims, inside, KV_HEADS * DIM, ROTARY)
            score = _score(tl.sum(q.to(tl.float32) * k.to(tl.float32), 1), scale, CAP)
            score = tl.where(part == 0, score, -float("inf"))
            raised = tl.maximum(best, score)
            weight = tl.exp2(score - raised)
            best, total = raised, total * tl.exp2(best - raised) + weight
            mixed, end = weight[:, None] * v.to(tl.float32), position

        begin, end = _share(position - window + 1, end, part, parts, COLUMNS)
        best, total, mixed = _attend(
            q, best, total, mixed, keys, values, tables + table, head, position, begin, end, scale,
            window, KV_HEADS, DIM, CAP, BLOCK, COLUMNS, WIDTH, True,
        )  # fmt: skip
        if not SHARED and part == 0:
            tl.store(keys + place, k, inside)
            tl.store(values + place, v, inside)
        _finish(
            out + token * HEADS * DIM, best, total, mixed, partials, arrivals, head, GROUP, part,
            parts, partial, HEADS, KV_HEADS, DIM, ROWS, WIDTH, KEPT, MERGED,
        )  # fmt: skip


@triton.jit
def store(
    qkv, queries, keys, values, angles, tiles, tables,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    """Before `prefill`: rotate its tokens, and write them to the cache."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    head, position, count, token, table, angle, part, _, _ = _tile(tiles, KV_HEADS)
    if (count > 0) & (part == 0):
        rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
        n, column = rows // GROUP, (head * GROUP + rows % GROUP) * DIM
        real = (n < count) & (dims < DIM)
        own = qkv + (token + n) * STRIDE
        q = _rotated(own + column, angles + (angle + n) * ROTARY, dims, real, ROTARY)
        tl.store(queries + (token + n) * HEADS * DIM + column + dims, q, real)

        if not SHARED:
            n = tl.arange(0, TOKENS)[:, None]
            real = (n < count) & (dims < DIM)
            own = qkv + (token + n) * STRIDE + (HEADS + head) * DIM
            own_angles = angles + (angle + n) * ROTARY
            k, v = _key_and_value(own, own_angles, dims, real, KV_HEADS * DIM, ROTARY)
            place = _places(tables + table, position + n, head, n < count, KV_HEADS, BLOCK) * DIM
            tl.store(keys + place + dims, k, real)
            tl.store(values + place + dims, v, real)


@triton.jit
def prefill(
    queries, out, keys, values, sinks, tiles, tables, partials, arrivals, scale, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, CAP: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
    KEPT: tl.constexpr, MERGED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    """For sequences with several new tokens: chunks of prompts, and draft tokens."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    head, position, count, token, table, _, part, parts, partial = _tile(tiles, KV_HEADS)
    if count > 0:
        rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
        n, column = rows // GROUP, (head * GROUP + rows % GROUP) * DIM
        real = (n < count) & (dims < DIM)
        q = tl.load(queries + (token + n) * HEADS * DIM + column + dims, real, 0.0)
        best, total = _opening(sinks, head, part, GROUP, ROWS, SINKS)
        mixed = tl.zeros([ROWS, WIDTH], tl.float32)

        # Unless a window cuts them off, all rows see the keys before `plain`, and need no mask.
        begin, end = _share(position - window + 1, position + count, part, parts, COLUMNS)
        plain = tl.where(position + count <= window, position // COLUMNS * COLUMNS, 0)
        plain = tl.minimum(tl.maximum(plain, begin), end)
        best, total, mixed = _attend(
            q, best, total, mixed, keys, values, tables + table, head, position + n, begin, plain,
            scale, window, KV_HEADS, DIM, CAP, BLOCK, COLUMNS, WIDTH, False,
        )  # fmt: skip
        best, total, mixed = _attend(
            q, best, total, mixed, keys, values, tables + table, head, position + n, plain, end,
            scale, window, KV_HEADS, DIM, CAP, BLOCK, COLUMNS, WIDTH, True,
        )  # fmt: skip
        _finish(
            out + token * HEADS * DIM, best, total, mixed, partials, arrivals, head, count * GROUP,
            part, parts, partial, HEADS, KV_HEADS, DIM, ROWS, WIDTH, KEPT, MERGED,
        )  # fmt: skip


@triton.jit
def _tile(tiles, KV_HEADS: tl.constexpr):
    """This program's KV head, and the words of its tile."""
    at = tiles + tl.program_id(0) // KV_HEADS * 8
    return (
        tl.program_id(0) % KV_HEADS, tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7),
    )  # fmt: skip


@triton.jit
def _opening(sinks, head, part, GROUP: tl.constexpr, ROWS: tl.constexpr, SINKS: tl.constexpr):
    """The best scores and the totals of a softmax before its keys. The first part has the sinks."""
    best, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if SINKS:
        own = tl.load(sinks + head * GROUP + tl.arange(0, ROWS) % GROUP).to(tl.float32) * LOG2_E
        best, total = tl.where(part == 0, own, best), tl.where(part == 0, 1.0, total)
    return best, total


@triton.jit
def _share(first, end, part, parts, COLUMNS: tl.constexpr):
    """One part of the positions from `first` to `end`. It starts at a multiple of COLUMNS."""
    first = tl.maximum(first, 0) // COLUMNS * COLUMNS
    each = tl.cdiv(tl.cdiv(end - first, COLUMNS), parts) * COLUMNS
    return first + part * each, tl.minimum(first + (part + 1) * each, end)


@triton.jit
def _places(table, positions, head, mask, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """The rows of the cache that hold these positions."""
    blocks = tl.load(table + positions // BLOCK, mask, 0).to(tl.int64)
    return (blocks * KV_HEADS + head) * BLOCK + positions % BLOCK


@triton.jit
def _rotated(heads, angles, dims, mask, ROTARY: tl.constexpr):
    x = tl.load(heads + dims, mask, 0.0)
    if ROTARY > 0:
        HALF: tl.constexpr = ROTARY // 2
        turns = mask & (dims < ROTARY)
        partner = tl.load(heads + (dims + HALF) % ROTARY, turns, 0.0).to(tl.float32)
        cos = tl.load(angles + dims % HALF, turns, 1.0)
        sin = tl.load(angles + HALF + dims % HALF, turns, 0.0)
        x = (x.to(tl.float32) * cos + partner * tl.where(dims < HALF, -sin, sin)).to(x.dtype)
    return x


@triton.jit
def _key_and_value(key, angles, dims, mask, APART: tl.constexpr, ROTARY: tl.constexpr):
    """A value that is not finite spoils its key instead. Masks hide keys, but 0 * NaN is NaN."""
    k, v = _rotated(key, angles, dims, mask, ROTARY), tl.load(key + APART + dims, mask, 0.0)
    finite = tl.abs(v.to(tl.float32)) < float("inf")
    k = tl.where(finite, k.to(tl.float32), float("nan")).to(k.dtype)
    return k, tl.where(finite, v, 0.0).to(v.dtype)


@triton.jit
def _score(products, scale, CAP: tl.constexpr):
    """In bits, for exp2."""
    if CAP > 0:
        scores = (1 - 2 / (tl.exp(products * (scale * 2 / CAP)) + 1)) * (CAP * LOG2_E)  # tanh
    else:
        scores = products * (scale * LOG2_E)
    return scores


@triton.jit
def _attend(
    q, best, total, mixed, keys, values, table, head, positions, begin, end, scale, window,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the keys from `begin` to `end` to a running softmax of queries at `positions`."""
    columns, dims = tl.arange(0, COLUMNS), tl.arange(0, WIDTH)[None, :]
    offsets = columns[:, None] * DIM + dims
    for start in range(begin, end, COLUMNS):
        first = _places(table, start, head, True, KV_HEADS, BLOCK) * DIM
        mask = dims < DIM
        if MASKED:  # what lies past the end is stale, and may be NaN
            mask = mask & (start + columns < end)[:, None]
        k = tl.load(keys + first + offsets, mask, 0.0)
        v = tl.load(values + first + offsets, mask, 0.0)
        scores = _score(tl.dot(q, tl.trans(k), input_precision="ieee"), scale, CAP)
        if MASKED:
            at = (start + columns)[None, :]
            visible = (at < end) & (at <= positions) & (at > positions - window)
            scores = tl.where(visible, scores, -float("inf"))
        raised = tl.maximum(best, tl.max(scores, 1))
        fade, weights = tl.exp2(best - raised), tl.exp2(scores - raised[:, None])
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        best = raised
    return best, total, mixed


@triton.jit
def _finish(
    out, best, total, mixed, partials, arrivals, head, real_rows, part, parts, partial,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, MERGED: tl.constexpr,
):  # fmt: skip
    """Write a tile's result. If it has several parts, the last one to finish merges them.

    A partial result is KEPT rows of weighted values, then their best scores, then their totals.
    """
    SIZE: tl.constexpr = KEPT * (WIDTH + 4)
    if parts == 1:
        _write(out, mixed / total[:, None], head, real_rows, HEADS, KV_HEADS, DIM, ROWS, WIDTH)
    else:
        rows, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)
        partials += (partial * KV_HEADS + head * parts) * SIZE
        own, real = partials + part * SIZE, rows < real_rows
        tl.store(own + rows[:, None] * WIDTH + dims[None, :], mixed, real[:, None])
        tl.store(own + KEPT * WIDTH + rows, best, real)
        tl.store(own + KEPT * (WIDTH + 1) + rows, total, real)
        tl.debug_barrier()
        arrivals += partial * KV_HEADS + head
        if tl.atomic_add(arrivals, 1) == parts - 1:
            tl.store(arrivals, 0)
            merged = _merge(partials, parts, real_rows, WIDTH, KEPT, MERGED, SIZE)
            _write(out, merged, head, real_rows, HEADS, KV_HEADS, DIM, KEPT, WIDTH)


@triton.jit
def _merge(
    partials, parts, real_rows,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, MERGED: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """MERGED parts at a time, so that their loads overlap."""
    rows, dims = tl.arange(0, KEPT)[None, :, None], tl.arange(0, WIDTH)[None, None, :]
    best = tl.full([MERGED, KEPT, 1], LOWEST, tl.float32)
    total = tl.zeros([MERGED, KEPT, 1], tl.float32)
    mixed = tl.zeros([MERGED, KEPT, WIDTH], tl.float32)
    for first in range(0, parts, MERGED):
        part = first + tl.arange(0, MERGED)[:, None, None]
        at, real = partials + part * SIZE, (part < parts) & (rows < real_rows)
        its_mixed = tl.load(at + rows * WIDTH + dims, real, 0.0, cache_modifier=".cg")
        its_best = tl.load(at + KEPT * WIDTH + rows, real, LOWEST, cache_modifier=".cg")
        its_total = tl.load(at + KEPT * (WIDTH + 1) + rows, real, 0.0, cache_modifier=".cg")
        raised = tl.maximum(best, its_best)
        fade, weight = tl.exp2(best - raised), tl.exp2(its_best - raised)
        total, mixed = total * fade + its_total * weight, mixed * fade + its_mixed * weight
        best = raised
    weight = tl.exp2(best - tl.max(best, 0)[None, :, :])
    return tl.sum(mixed * weight, 0) / tl.sum(total * weight, 0)


@triton.jit
def _write(
    out, result, head, real_rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    at = out + (rows // GROUP * HEADS + head * GROUP + rows % GROUP) * DIM + dims
    tl.store(at, result.to(out.dtype.element_ty), (rows < real_rows) & (dims < DIM))
