"""How much an executor takes at once, and how large its KV cache is."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.graph.pieces import MAX_TOKENS
from trtgen.kernels.span import BLOCK_SIZE, blocks_for

# A step is padded to one of these numbers of tokens. Up to 256, reading the weights takes the time,
# and the products that TensorRT picks for 32 tokens are slower than those for 64.
BUCKETS = (1, 8, 16, 64, 128, 256, 384, 512, 768, 1024, 1536, MAX_TOKENS)
FEWEST_ROWS = 64  # of logits: enough for `logits` and for speculation, whatever the batch

DEFAULT_BATCH, DEFAULT_TOKENS = 256, 65536
DEFAULT_SHARE, LARGEST_SHARE = 0.5, 0.9  # of the free memory


@dataclass(frozen=True)
class Limits:
    max_context: int
    max_batch: int
    may_shrink: bool = False  # nobody chose the context
    stable_length: float = math.inf  # see the spec
    sizes: tuple[int, ...] = BUCKETS
    blocks: int = 0  # in the KV cache
    recent_blocks: int = 0  # for sliding windows or recurrent states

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


def check_memory_setting(memory: object) -> None:
    size = float(memory) if isinstance(memory, Real) and 0 < memory < 2**63 else 1.0  # type: ignore[operator]
    if memory is not None and not (size < 1 or (size > 1 and size.is_integer())):
        raise ArgumentError(
            "kv_cache_memory must be a whole number of bytes, or a share of the free memory "
            f"between 0 and 1, not {memory!r:.80}."
        )


def with_kv_cache(limits: Limits, memory: float | None, block_bytes: int, free: int) -> Limits:
    """Size the KV cache by `memory`, the setting `kv_cache_memory`. It holds a full context."""
    context = blocks_for(limits.max_context)
    share = DEFAULT_SHARE if limits.may_shrink else LARGEST_SHARE  # the most that one context gets
    if memory is None:
        blocks = min(max(DEFAULT_TOKENS // BLOCK_SIZE, context), limits.max_batch * context)
        blocks = min(blocks, int(free * DEFAULT_SHARE) // block_bytes)
        blocks = max(blocks, min(context, int(free * share) // block_bytes))
    elif memory < 1:
        blocks = min(int(free * memory) // block_bytes, limits.max_batch * context)
    elif memory <= free:
        blocks = int(memory) // block_bytes
    else:
        raise ArgumentError(
            f"kv_cache_memory is {gib(memory)}, and only {gib(free)} are free beside the model."
        )
    if blocks >= context:
        return replace(limits, blocks=blocks)
    if blocks > 0 and limits.may_shrink:
        return replace(limits, blocks=blocks, max_context=blocks * BLOCK_SIZE)
    setting = f"at most {share} of that" if memory is None else f"kv_cache_memory={memory}"
    raise TrtgenError(
        f"A max_context of {limits.max_context} needs a KV cache of {gib(context * block_bytes)}. "
        f"Beside the model {gib(free)} are free, and {setting} holds {max(blocks, 0) * BLOCK_SIZE} "
        "tokens. Lower max_context, give the KV cache more memory, or use a smaller model."
    )


def gib(size: float) -> str:
    return f"{max(size, 0) / 2**30:.3g} GiB"


def _up_to(sizes: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(sizes[: bisect_left(sizes, count) + 1])
