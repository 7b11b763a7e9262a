"""The Triton kernels for products and routing. reference.py computes the same.

A program of `product` takes some rows of one matrix, a part of their columns, and a tile of tokens.
The weights are the left operand, which the tensor cores take from registers, so they are widened
there. graph/packing.py has their layout.

    tiles      their number, and then for each its expert, first place in `members`, and size
    members    [experts, MOST]: the rows of `out` that each expert has to compute

Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def route(
    x, out, scales, count, counts, members, tiles, tile_tokens,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, RENORMALIZED: tl.constexpr, SCALED: tl.constexpr,
    WIDTH: tl.constexpr, MOST: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Each token joins its experts. The last to do so cuts their members into tiles."""
    token, tokens, experts = tl.program_id(0), tl.load(count), tl.arange(0, WIDTH)
    if EARLY:
        tl.extra.cuda.gdc_wait()
    logits = tl.load(x + token * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    if token < tokens:
        left = tl.where(experts < EXPERTS, tl.where(logits > -3e38, logits, -3e38), -float("inf"))
        ranks = tl.full([WIDTH], CHOSEN, tl.int32)
        for rank in tl.static_range(CHOSEN):
            best = experts == tl.argmax(left, 0)
            ranks, left = tl.where(best, rank, ranks), tl.where(best, -float("inf"), left)
        chosen, rows = ranks < CHOSEN, token * CHOSEN + ranks
        places = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")

        shares = tl.exp(logits - tl.max(logits, 0))
        everyone = tl.sum(shares, 0)
        if RENORMALIZED:  # a logit that is not finite still reaches the result
            shares /= tl.sum(tl.where(chosen, shares, 0.0), 0) + 0 * everyone
        else:
            shares /= everyone
        if SCALED:
            shares *= tl.load(scales + experts, chosen, 0.0).to(tl.float32)
        tl.store(out + rows, shares, chosen)
        tl.store(members + experts * MOST + places, rows, chosen)

        tl.debug_barrier()
        if tl.atomic_add(counts + WIDTH, 1) == tokens - 1:
            tl.store(counts + WIDTH, 0)
            sizes = tl.atomic_xchg(counts + experts, 0, sem="relaxed")
            own = tl.cdiv(sizes, tile_tokens)
            tl.store(tiles, tl.sum(own, 0))
            at = tiles + 1 + 3 * (tl.cumsum(own, 0) - own)
            for n in range(tl.max(own, 0)):
                tl.store(at + 3 * n, experts, n < own)
                tl.store(at + 3 * n + 1, experts * MOST + n * tile_tokens, n < own)
                tl.store(at + 3 * n + 2, sizes - n * tile_tokens, n < own)


@triton.jit
def product(
    x, out, weight, scales, zeros, bias, routing_weights, count, members, tiles, partials, arrivals,
    most_tiles,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, PER_WORD: tl.constexpr,
    WORDS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, ZERO: tl.constexpr,
    BIAS: tl.constexpr, ROUTED: tl.constexpr, FANNED: tl.constexpr, SHARES: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr,
    LATE: tl.constexpr, AHEAD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A row of `x` serves FANNED rows of `out`. With LATE, a group's scale follows its sum.

    While the kernel before it runs, it has AHEAD cache lines of each row fetched.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    EACH: tl.constexpr = ((WORDS + STEP - 1) // STEP + PARTS - 1) // PARTS * STEP
    job, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    tile, tokens, size = job % most_tiles, tl.arange(0, TOKENS), tl.load(count)
    if ROUTED:  # an empty step has routed nothing, and the tiles are stale
        if EARLY and not AHEAD:
            tl.extra.cuda.gdc_wait()
        own = tiles + 1 + 3 * tile
        expert, start = tl.load(own), tl.load(own + 1)
        size = tl.where((size > 0) & (tile < tl.load(tiles)), tl.load(own + 2), 0)
    else:
        expert, size = 0, size - tile * TOKENS
    real, rows = tokens < size, job // most_tiles * ROWS + tl.arange(0, ROWS)
    targets = tl.load(members + start + tokens, real, 0) if ROUTED else tile * TOKENS + tokens
    stored = expert * N + (rows if N % ROWS == 0 else tl.minimum(rows, N - 1))
    if EARLY:
        if AHEAD and size > 0:
            LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
            first = part * EACH + tl.minimum(tl.arange(0, AHEAD) * LINE, EACH - 1)
            _prefetch(weight + stored[:, None].to(tl.int64) * WORDS + tl.minimum(first, WORDS - 1))
            if GROUP:
                _prefetch(scales + stored * GROUPS)
        tl.extra.cuda.gdc_wait()
    if size > 0:
        columns = tl.arange(0, STEP)
        codes = weight + stored[:, None].to(tl.int64) * WORDS + columns[None, :]
        sources = x + (targets // FANNED)[None, :] * K + columns[:, None]
        total = tl.zeros([ROWS, TOKENS], tl.float32)
        for word in range(part * EACH, tl.minimum((part + 1) * EACH, WORDS), STEP):
            if WORDS % STEP == 0:
                words = tl.load(codes + word)
            else:
                words = tl.load(codes + word, (word + columns < WORDS)[None, :], 0)
            factors, points = (), ()  # all loads come first, so that they overlap
            for place in tl.static_range(PER_WORD):
                group, later = stored * GROUPS, place * WORDS // GROUP if GROUP else 0
                if GROUP:  # in this form, the places share an address if the groups line up
                    group += (word + place * WORDS % GROUP) // GROUP
                factors += (tl.load(scales + group + later)[:, None] if GROUP else 1,)
                points += (tl.load(zeros + group + later)[:, None] if ZERO < 0 else ZERO,)
            for place in tl.static_range(PER_WORD):
                mask = real[None, :]
                if PER_WORD * WORDS > K or WORDS % STEP:
                    mask &= (word + columns < min(WORDS, K - place * WORDS))[:, None]
                inputs = tl.load(sources + place * WORDS + word, mask, 0.0)
                values = _values(words, points[place], place, KIND, DTYPE)
                if GROUP and LATE:
                    sums = tl.dot(values.to(DTYPE), inputs, input_precision="ieee")
                    total += sums * factors[place].to(tl.float32)
                else:
                    values = _scaled(values, factors[place], DTYPE) if GROUP else values.to(DTYPE)
                    total = tl.dot(values, inputs, total, input_precision="ieee")

        last = True
        if PARTS > 1:  # the last part to finish adds them up, in their order
            at = partials + (job * PARTS * TOKENS + tokens[None, :]) * ROWS
            at += tl.arange(0, ROWS)[:, None]
            tl.store(at + part * TOKENS * ROWS, total, real[None, :])
            tl.debug_barrier()
            last = tl.atomic_add(arrivals + job, 1) == PARTS - 1
        if last:
            if PARTS > 1:
                tl.store(arrivals + job, 0)
                total = tl.zeros([ROWS, TOKENS], tl.float32)
                for n in tl.static_range(PARTS):
                    total += tl.load(at + n * TOKENS * ROWS, real[None, :], 0, cache_modifier=".cg")
            if KIND != "plain" and GROUP == 0:
                total *= tl.load(scales + stored)[:, None] * (2.0**24 if KIND == "int8" else 1.0)
            if BIAS != 0:
                total += tl.load(bias + stored)[:, None].to(tl.float32) * BIAS
            if SHARES:
                total *= tl.load(routing_weights + targets, real, 0.0)[None, :]
            inside = real[None, :] & (rows < N)[:, None]
            tl.store(out + targets[None, :] * N + rows[:, None], total.to(DTYPE), inside)


@triton.jit
def _prefetch(addresses):
    CODE: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(CODE, "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def _values(words, zero, place: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """What one code of each word stands for. Bits are moved into a 16-bit float, which is exact."""
    IN_BF16: tl.constexpr = tl.bfloat16 == DTYPE and KIND != "uint8"
    HALF: tl.constexpr = tl.bfloat16 if IN_BF16 else tl.float16
    MANTISSA: tl.constexpr = 7 if IN_BF16 else 10
    BIAS: tl.constexpr = 127 if IN_BF16 else 15
    BITS: tl.constexpr = 4 if KIND == "uint4" or KIND == "e2m1" else 8
    if KIND == "plain":
        values = words
    elif KIND == "int8":
        values = (words << 24 - 8 * place).to(tl.float32) * 2.0**-24
    elif KIND == "uint4" or KIND == "uint8":  # as the last bits of a power of two
        bits = _moved(words, BITS * place, 2**BITS - 1, BIAS + MANTISSA << MANTISSA)
        values = bits.to(HALF, bitcast=True) - (tl.cast(zero, HALF) + 2**MANTISSA)
    else:  # as a number near the smallest
        LOWEST: tl.constexpr = MANTISSA - (1 if KIND == "e2m1" else 3)
        sign = _moved(words, BITS * (place + 1) - 16, -0x8000, 0)
        bits = _moved(words, BITS * place - LOWEST, 2 ** (BITS - 1) - 1 << LOWEST, sign)
        FACTOR: tl.constexpr = 2.0 ** (BIAS - (1 if KIND == "e2m1" else 7))
        values = bits.to(HALF, bitcast=True) * tl.full([], FACTOR, HALF)
    return values


@triton.jit
def _moved(words, RIGHT: tl.constexpr, MASK: tl.constexpr, others):
    """(words >> RIGHT) & MASK | others, for the two words in a register at once."""
    others = tl.cast(others, tl.int16)
    if INTERPRETED:
        moved = (words >> RIGHT if RIGHT >= 0 else words << -RIGHT) & MASK | others
    else:
        SHIFT: tl.constexpr = f"sh{'r' if RIGHT >= 0 else 'l'}.b32 t, $1, {max(RIGHT, -RIGHT)}"
        moved = tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; {SHIFT}; lop3.b32 $0, t, $2, $3, 0xEA; }}",
            "=r,r,r,r",
            [words, tl.full([], MASK, tl.int16), others],
            tl.int16,
            is_pure=True,
            pack=2,
        )
    return moved


@triton.jit
def _scaled(values, scales, DTYPE: tl.constexpr):
    if values.dtype == DTYPE and (scales.dtype == DTYPE or scales.dtype == tl.bfloat16):
        scaled = values * scales.to(DTYPE)
    else:
        scaled = (values.to(tl.float32) * scales.to(tl.float32)).to(DTYPE)
    return scaled
