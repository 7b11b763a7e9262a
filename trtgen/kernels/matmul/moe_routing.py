"""The MoE routing kernel: top-k and softmax, and grouping the tokens by expert for the MoE matmul.

Each pair of a token and one of its experts has a fixed row, `token * TOP_K + rank`, in the routing
weights and in the MoE matmul's output. The kernel fills two tables for that matmul:

    expert_rows   [NUM_EXPERTS, MAX_TOKENS]: the rows that each expert must compute, in any order
    tiles         the number of tiles, and then three integers for each tile: its expert, its start
                  in `expert_rows`, and how many of the expert's rows are left from there on
"""

import triton
import triton.language as tl


@triton.jit
def moe_route(
    x, out, scales, num_tokens_ptr, counters, expert_rows, tiles, block_m,
    NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    HAS_SCALES: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, MAX_TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Route one token in each program, from the router's logits `x` to the routing weights `out`.

    `counters` has each expert's number of rows so far, and then the number of finished tokens. The
    last program to finish writes `tiles`, and resets the counters to zero for the next launch.
    """
    token = tl.program_id(0)
    num_tokens = tl.load(num_tokens_ptr)
    experts = tl.arange(0, BLOCK_EXPERTS)
    if EARLY:
        tl.extra.cuda.gdc_wait()
    logits = tl.load(x + token * NUM_EXPERTS + experts, experts < NUM_EXPERTS, -float("inf"))
    if token < num_tokens:
        ranks = _top_k_ranks(logits, experts, NUM_EXPERTS, TOP_K)
        is_chosen = ranks < TOP_K
        rows = token * TOP_K + ranks
        indices = tl.atomic_add(counters + experts, 1, is_chosen, sem="relaxed")

        weights = tl.exp(logits - tl.max(logits, 0))
        denominator = tl.sum(weights, 0)
        if RENORMALIZE:  # With `0 * denominator`, a NaN logit of any expert reaches the result.
            weights /= tl.sum(tl.where(is_chosen, weights, 0.0), 0) + 0 * denominator
        else:
            weights /= denominator
        if HAS_SCALES:
            weights *= tl.load(scales + experts, is_chosen, 0.0).to(tl.float32)
        tl.store(out + rows, weights, is_chosen)
        tl.store(expert_rows + experts * MAX_TOKENS + indices, rows, is_chosen)

        tl.debug_barrier()
        num_finished = counters + BLOCK_EXPERTS
        if tl.atomic_add(num_finished, 1) == num_tokens - 1:
            tl.store(num_finished, 0)
            num_rows = tl.atomic_xchg(counters + experts, 0, sem="relaxed")
            _write_tiles(tiles, experts, num_rows, block_m, MAX_TOKENS)


@triton.jit
def load_tile(tiles, index, num_tokens):
    """Return a tile's expert, its start in `expert_rows`, and the rows that are left from there."""
    entry = tiles + 1 + 3 * index
    expert = tl.load(entry)
    start = tl.load(entry + 1)
    # A step without tokens has routed nothing, and leaves `tiles` stale.
    num_rows = tl.where((num_tokens > 0) & (index < tl.load(tiles)), tl.load(entry + 2), 0)
    return expert, start, num_rows


@triton.jit
def _top_k_ranks(logits, experts, NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Return each expert's rank among the best TOP_K, and TOP_K for all other experts."""
    # NaN and -inf become finite, so that TOP_K different, existing experts are always chosen.
    candidates = tl.where(logits > -3e38, logits, -3e38)
    candidates = tl.where(experts < NUM_EXPERTS, candidates, -float("inf"))
    ranks = tl.full(experts.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = experts == tl.argmax(candidates, 0)
        ranks = tl.where(is_best, rank, ranks)
        candidates = tl.where(is_best, -float("inf"), candidates)
    return ranks


@triton.jit
def _write_tiles(tiles, experts, num_rows, block_m, MAX_TOKENS: tl.constexpr):
    """Cut each expert's rows into tiles of `block_m`."""
    num_tiles = tl.cdiv(num_rows, block_m)
    tl.store(tiles, tl.sum(num_tiles, 0))
    first_entries = tiles + 1 + 3 * (tl.cumsum(num_tiles, 0) - num_tiles)
    for index in range(tl.max(num_tiles, 0)):
        entries = first_entries + 3 * index
        has_tile = index < num_tiles
        tl.store(entries, experts, has_tile)
        tl.store(entries + 1, experts * MAX_TOKENS + index * block_m, has_tile)
        tl.store(entries + 2, num_rows - index * block_m, has_tile)
