"""How much an executor takes at once, and how large its KV cache is."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.graph.subgraphs import MAX_TOKENS
from trtgen.kernels.layers import NO_WINDOW, BlockBytes
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, blocks_for

# A step is padded to one of these numbers of tokens. Up to 256, reading the weights takes the time,
# and the products that TensorRT picks for 32 tokens are slower than those for 64.
BUCKETS = (1, 8, 16, 64, 128, 256, 384, 512, 768, 1024, 1536, MAX_TOKENS)
FEWEST_ROWS = 64  # of logits: enough for `logits` and for speculation, whatever the batch

DEFAULT_BATCH, DEFAULT_TOKENS = 256, 65536
DEFAULT_SHARE, LARGEST_SHARE = 0.5, 0.9  # of the free memory
ONE_CONTEXT = 2 / 3  # of a KV cache with both kinds of block: the most that a default context takes

# The memory is split between the two kinds of block for sequences of about a thousand tokens.
USUAL_BLOCKS = 16
USUAL_STATES, MOST_STATES = 1.25, 3  # for each sequence, with snapshots
LEAST_CHUNK = 256  # tokens of a prompt that fit beside a sliding window
MOST_EMPTY_BLOCKS = 2**16  # if no layer has full blocks, they only name prefixes


@dataclass(frozen=True)
class Limits:
    max_context: int
    max_batch: int
    may_shrink: bool = False  # nobody chose the context
    longrope_threshold: float = math.inf  # see the spec
    sizes: tuple[int, ...] = BUCKETS
    blocks: int = 0  # in the KV cache
    num_hybrid_blocks: int = 0  # for sliding windows or recurrent states
    window: int = NO_WINDOW  # the positions whose recent blocks a token needs, with its own
    recurrent: bool = False  # those hold states, and the window is 2

    @property
    def window_blocks(self) -> int:
        """The most that a window touches."""
        return blocks_for(self.window - 1) + 1

    @cached_property
    def buckets(self) -> tuple[int, ...]:
        """The sizes that a step can reach."""
        return _up_to(self.sizes, self.max_batch * self.max_context)

    @cached_property
    def row_buckets(self) -> tuple[int, ...]:
        """The same for its rows of logits, and so for its spans."""
        rows = _up_to([n for n in self.buckets if n.bit_count() == 1], self.max_batch)
        return max(rows, _up_to(self.buckets, FEWEST_ROWS), key=max)

    @property
    def max_tokens(self) -> int:
        return self.buckets[-1]

    @property
    def max_rows(self) -> int:
        return self.row_buckets[-1]


def bucket_for(count: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, count)]


def with_kv_cache(limits: Limits, memory: float | None, sizes: BlockBytes, free: int) -> Limits:
    """Size the KV cache by `memory`, the setting `kv_cache_memory`. It holds a full context."""
    share = DEFAULT_SHARE if limits.may_shrink else LARGEST_SHARE  # the most that one context gets
    if memory is None:
        budget, for_one = free * DEFAULT_SHARE, free * share
    elif memory < 1 or memory <= free:
        budget = for_one = free * memory if memory < 1 else memory
    else:
        raise ArgumentError(
            f"kv_cache_memory is {gib(memory)}, and only {gib(free)} are free beside the model."
        )
    if limits.may_shrink and all(sizes):  # or one context leaves no recent blocks for a batch
        for_one *= ONE_CONTEXT

    def size_of(blocks: tuple[int, int]) -> int:
        return blocks[0] * sizes.full + blocks[1] * sizes.recent

    if (needed := size_of(_least(limits, limits.max_context))) > for_one:
        shorter = reversed(range(0, limits.max_context, BLOCK_SIZE))
        context = next(n for n in shorter if not n or size_of(_least(limits, n)) <= for_one)
        if not (context and limits.may_shrink):
            setting = f"at most {share} of that" if memory is None else f"kv_cache_memory={memory}"
            raise TrtgenError(
                f"A max_context of {limits.max_context} needs a KV cache of {gib(needed)}. "
                f"Beside the model {gib(free)} are free, and {setting} holds {context} tokens. "
                "Lower max_context, give the KV cache more memory, or use a smaller model."
            )
        limits = replace(limits, max_context=context)

    pools = partial(_pools, limits, capped=memory is None or memory < 1)
    amounts = range(DEFAULT_TOKENS // BLOCK_SIZE + 1 if memory is None else 2**31)
    fitting = bisect_right(amounts, budget, lo=1, key=lambda amount: size_of(pools(amount)))
    blocks, num_hybrid_blocks = pools(fitting - 1)
    if not sizes.full:
        contexts = limits.max_batch * blocks_for(limits.max_context)
        blocks = max(blocks, min(contexts, MOST_EMPTY_BLOCKS))
    return replace(
        limits, blocks=blocks, num_hybrid_blocks=num_hybrid_blocks if sizes.recent else 0
    )


def _least(limits: Limits, context: int) -> tuple[int, int]:
    """The full and recent blocks for one context."""
    blocks = blocks_for(context)
    if not limits.recurrent:
        return blocks, min(blocks, limits.window_blocks + blocks_for(LEAST_CHUNK))
    # A sequence and its snapshots. The check of the largest step may need several contexts too.
    return blocks, MOST_STATES + min(-(-limits.max_tokens // context), limits.max_batch, MAX_CHUNKS)


def _pools(limits: Limits, amount: int, capped: bool) -> tuple[int, int]:
    """The full and recent blocks for `amount` blocks of usual sequences, or for one context."""
    context, least = _least(limits, limits.max_context)
    batch = limits.max_batch if capped else amount
    blocks = min(amount, batch * context)
    if limits.recurrent:
        recent = min(int(amount / USUAL_BLOCKS * USUAL_STATES), least + batch * MOST_STATES)
    else:  # each has a window and room to grow, and perhaps a checkpoint. One has a chunk too.
        each, chunk = limits.window_blocks + 1, blocks_for(MAX_TOKENS)
        recent = min(blocks, chunk + min(amount * each // USUAL_BLOCKS, 2 * batch * each))
    return max(blocks, context), max(recent, least)


def gib(size: float) -> str:
    return f"{max(size, 0) / 2**30:.3g} GiB"


def _up_to(sizes: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(sizes[: bisect_left(sizes, count) + 1])
