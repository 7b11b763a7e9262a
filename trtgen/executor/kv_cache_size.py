"""Choosing how many blocks the KV cache has."""

from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.executor.limits import Limits
from trtgen.graph.subgraphs import MAX_TOKENS
from trtgen.kernels.layers import BlockBytes
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, blocks_for

DEFAULT_TOKENS = 65536
# These are shares of the free memory. A context that the user chose may take the larger one.
DEFAULT_SHARE = 0.5
LARGEST_SHARE = 0.9
# In a hybrid model a default context takes at most this share, which leaves room for a batch.
HYBRID_CONTEXT_SHARE = 2 / 3

# The memory is split between the two pools as sequences of about a thousand tokens need it.
TYPICAL_BLOCKS = 16
# These count recurrent states for each sequence, including its snapshots.
TYPICAL_STATES = 1.25
MAX_STATES = 3
MIN_CHUNK = 256  # A prompt chunk of this many tokens always fits beside a sliding window.
# If no layer attends to all positions, the main blocks take no memory and only name prefixes.
MAX_EMPTY_BLOCKS = 2**16


class NumBlocks(NamedTuple):
    full: int
    hybrid: int

    def num_bytes(self, sizes: BlockBytes) -> int:
        return self.full * sizes.full + self.hybrid * sizes.hybrid


class Margins(NamedTuple):
    """The extra rules for sizing a KV cache on a GPU whose memory is short."""

    min_context: int = 0  # To reach this length, a default context may take the largest share.
    graph_bytes: int = 0  # No share includes these bytes, which the CUDA graphs will need.


NO_MARGINS = Margins()


def with_kv_cache(
    limits: Limits,
    memory: float | None,
    sizes: BlockBytes,
    free: int,
    margins: Margins = NO_MARGINS,
) -> Limits:
    """Size the KV cache by `memory`, the setting `kv_cache_memory`. It holds a full context."""
    if memory is not None and memory >= 1 and memory > free:
        raise ArgumentError(
            f"kv_cache_memory is {gib(memory)}, and only {gib(free)} are free beside the model."
        )
    limits = _fit_context(limits, memory, sizes, free, margins)
    budget = _budget(memory, free, DEFAULT_SHARE, margins)
    # Only a size in bytes may give more blocks than a full batch can use.
    capped = memory is None or memory < 1

    def num_bytes(amount: int) -> int:
        return _pools(limits, amount, capped).num_bytes(sizes)

    amounts = range(DEFAULT_TOKENS // BLOCK_SIZE + 1 if memory is None else 2**31)
    largest_amount = bisect_right(amounts, budget, lo=1, key=num_bytes) - 1
    num_full, num_hybrid = _pools(limits, largest_amount, capped)
    if not sizes.full:
        whole_batch = limits.max_batch * blocks_for(limits.max_context)
        num_full = max(num_full, min(whole_batch, MAX_EMPTY_BLOCKS))
    return replace(limits, num_blocks=num_full, num_hybrid_blocks=num_hybrid if sizes.hybrid else 0)


def blocks_for_context(limits: Limits, context: int) -> NumBlocks:
    """Return the fewest blocks with which one sequence can reach this length."""
    num_full = blocks_for(context)
    if not limits.recurrent:
        chunk_blocks = blocks_for(max(MIN_CHUNK, limits.unsplit_tokens))
        return NumBlocks(num_full, min(num_full, limits.window_blocks + chunk_blocks))
    # The check of the largest step may need several sequences, each with a state.
    num_checked = min(-(-limits.max_tokens // context), limits.max_batch, MAX_CHUNKS)
    return NumBlocks(num_full, MAX_STATES + num_checked)


def gib(num_bytes: float) -> str:
    return f"{max(num_bytes, 0) / 2**30:.3g} GiB"


def _budget(memory: float | None, free: int, default_share: float, margins: Margins) -> float:
    if memory is not None and memory >= 1:
        return memory
    return min(free * (memory or default_share), free - margins.graph_bytes)


def _fit_context(
    limits: Limits, memory: float | None, sizes: BlockBytes, free: int, margins: Margins
) -> Limits:
    """Lower a default context until it fits. Refuse a chosen one that does not."""

    def num_bytes(context: int) -> int:
        return blocks_for_context(limits, context).num_bytes(sizes)

    def longest_within(budget: float, max_context: int) -> int:
        if num_bytes(max_context) <= budget:
            return max_context
        contexts = range(BLOCK_SIZE, max_context, BLOCK_SIZE)
        # Only below the size of the largest step can a longer context need fewer bytes.
        num_short = min(len(contexts), MAX_TOKENS // BLOCK_SIZE)
        contexts = contexts[: bisect_right(contexts, budget, lo=num_short, key=num_bytes)]
        return next((context for context in reversed(contexts) if num_bytes(context) <= budget), 0)

    share = DEFAULT_SHARE if limits.context_may_shrink else LARGEST_SHARE
    budget = _budget(memory, free, share, margins)
    if limits.context_may_shrink and sizes.full and sizes.hybrid:
        budget *= HYBRID_CONTEXT_SHARE
    fitting = longest_within(budget, limits.max_context)

    min_context = min(margins.min_context, limits.max_context)
    if fitting < min_context and (memory is None or LARGEST_SHARE <= memory < 1):
        share = LARGEST_SHARE
        fitting = longest_within(_budget(memory, free, share, margins), min_context)
    if fitting == limits.max_context or (fitting and limits.context_may_shrink):
        return replace(limits, max_context=fitting)
    setting = f"at most {share} of that" if memory is None else f"kv_cache_memory={memory}"
    raise TrtgenError(
        f"A max_context of {limits.max_context} needs a KV cache of "
        f"{gib(num_bytes(limits.max_context))}. "
        f"Beside the model {gib(free)} are free, and {setting} holds {fitting} tokens."
    )


def _pools(limits: Limits, amount: int, capped: bool) -> NumBlocks:
    """Size both pools for `amount` blocks of typical sequences, and at least for one context."""
    least = blocks_for_context(limits, limits.max_context)
    batch = limits.max_batch if capped else amount
    num_full = min(amount, batch * least.full)
    if limits.recurrent:
        typical = int(amount / TYPICAL_BLOCKS * TYPICAL_STATES)
        num_hybrid = min(typical, least.hybrid + batch * MAX_STATES)
    else:
        # Each sequence has a window and room to grow, and perhaps a second window at a prefix
        # boundary. One sequence also has a prompt chunk.
        per_sequence = limits.window_blocks + 1
        windows = min(amount * per_sequence // TYPICAL_BLOCKS, 2 * batch * per_sequence)
        num_hybrid = min(num_full, blocks_for(MAX_TOKENS) + windows)
    return NumBlocks(max(num_full, least.full), max(num_hybrid, least.hybrid))
