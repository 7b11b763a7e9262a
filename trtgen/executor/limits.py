"""An executor's limits: its context, its batch, its KV cache and the buckets of its steps."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from trtgen.graph.subgraphs import MAX_TOKENS
from trtgen.kernels.layers import NO_WINDOW, layers_of
from trtgen.kernels.span import blocks_for
from trtgen.models.config import ModelConfig

# A step is padded to one of these numbers of tokens. Up to 256, a step is bound by reading the
# weights. There is no 32, because TensorRT's matmuls for 32 tokens are slower than those for 64.
BUCKETS = (1, 8, 16, 64, 128, 256, 384, 512, 768, 1024, 1536, MAX_TOKENS)
MIN_ROWS = 64  # This many rows of logits serve `logits` and speculation, whatever the batch.
DEFAULT_BATCH = 256


@dataclass(frozen=True)
class Limits:
    """The most that an executor takes in a sequence, in a step and in its KV cache."""

    max_context: int
    max_batch: int
    context_may_shrink: bool = False  # The user did not choose the context, so a load may lower it.
    longrope_threshold: float = math.inf
    sizes: tuple[int, ...] = BUCKETS  # The candidates for `buckets`, in tokens.
    num_blocks: int = 0  # The size of the KV cache.
    num_hybrid_blocks: int = 0  # The number of sliding-window blocks or recurrent states.
    window: int = NO_WINDOW  # A token needs the hybrid blocks of this many latest positions.
    recurrent: bool = False  # The hybrid blocks hold recurrent states, and the window is 2.
    batch_may_shrink: bool = False  # The user did not choose `max_batch`.
    host_embedding: bool = False  # A GPU reads the input embedding from pinned host memory.
    unsplit_tokens: int = 0  # The tokens of an image may need a prompt chunk of this size.

    @classmethod
    def of_model(
        cls, config: ModelConfig, max_context: int | None = None, max_batch: int | None = None
    ) -> Self:
        """Return the limits that were asked for, with a default for each that is None."""
        layers = layers_of(config)
        recurrent = any(layer.config.recurrent for layer in layers)
        return cls(
            max_context=int(max_context or config.max_positions),
            max_batch=int(max_batch or DEFAULT_BATCH),
            context_may_shrink=not max_context,
            batch_may_shrink=not max_batch,
            longrope_threshold=config.longrope_threshold,
            window=2 if recurrent else min(layer.window for layer in layers),
            recurrent=recurrent,
        )

    @property
    def window_blocks(self) -> int:
        """Return the most blocks that one window touches."""
        return blocks_for(self.window - 1) + 1

    @cached_property
    def buckets(self) -> tuple[int, ...]:
        """Return the numbers of tokens that a step can be padded to."""
        return _up_to(self.sizes, self.max_batch * self.max_context)

    @cached_property
    def row_buckets(self) -> tuple[int, ...]:
        """Return the numbers of rows of logits that a step can be padded to."""
        powers_of_two = [size for size in self.buckets if size.bit_count() == 1]
        for_the_batch = _up_to(powers_of_two, self.max_batch)
        for_min_rows = _up_to(self.buckets, MIN_ROWS)
        return max(for_the_batch, for_min_rows, key=max)

    @property
    def max_tokens(self) -> int:
        return self.buckets[-1]

    @property
    def max_rows(self) -> int:
        """Return the most rows of logits in a step, which also bounds its spans."""
        return self.row_buckets[-1]


def bucket_for(count: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, count)]


def _up_to(sizes: Sequence[int], count: int) -> tuple[int, ...]:
    """Keep the sizes up to the first that holds `count`."""
    return tuple(sizes[: bisect_left(sizes, count) + 1])
