"""What each layer remembers of earlier tokens, and where.

A layer that attends to all positions keeps them in the blocks of a span's `block_table`. The others
need only the latest, and keep them in recent blocks, from a pool of their own. For a sliding layer
those hold keys and values too. For a recurrent one, a recent block holds the state after the last
token that was computed in its positions. So a full one never changes, and can be shared.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.delta.state import StateLayout
from trtgen.kernels.span import BLOCK_SIZE, Span
from trtgen.models.config import ModelConfig

NO_WINDOW = 2**30


class Layer(NamedTuple):
    config: ModelConfig  # with this layer's values
    scale: float
    window: int  # the positions that a query sees, with its own
    rope: str  # the name of its angles
    owner: int  # the layer that writes the cache which this one reads
    kv_cache_dtype: str | None = None  # "int8" or "fp8", if keys and values are quantized

    @property
    def recent(self) -> bool:
        return self.config.recurrent or self.window != NO_WINDOW

    def table(self, span: Span) -> Sequence[int]:
        return span.hybrid_blocks if self.recent else span.block_table

    def block_bytes(self, itemsize: int) -> int:
        """Its part of a block. States are FP32."""
        if self.config.recurrent and self.config.delta:
            return 4 * StateLayout.of(self.config.delta).size
        heads = 0 if self.config.shares_kv else self.config.kv_heads
        return 2 * heads * BLOCK_SIZE * self.config.head_dim * itemsize


def layers_of(config: ModelConfig, kv_cache_dtype: str | None = None) -> list[Layer]:
    layers, owners = [], {}
    for index, (own, scale) in enumerate(
        zip(config.each_layer, config.attention_scales, strict=True)
    ):
        sliding = index in config.sliding_layers
        window = (sliding and config.sliding_window) or NO_WINDOW
        if not own.shares_kv:
            owners[window] = index
        rope = "sliding_rope" if sliding and config.sliding_rope else "rope"
        layers.append(Layer(own, scale, window, rope, owners[window], kv_cache_dtype))
    return layers


class BlockBytes(NamedTuple):
    """The size of a block from each of the two pools, over all layers."""

    full: int
    hybrid: int = 0


def rope_tables(config: ModelConfig, max_context: int) -> dict[str, NDArray[np.float32]]:
    """Compute the RoPE cosines and sines for each position, by the name of the table.

    If a sequence can cross the LongRoPE threshold, the rows for long sequences follow.
    """
    tables = {}
    for name, rope in config.ropes.items():
        frequencies = [rope.frequencies]
        if config.longrope_threshold < max_context:
            frequencies.append(rope.long_frequencies or rope.frequencies)
        angles = np.vstack([np.outer(np.arange(max_context), each) for each in frequencies])
        angles = (angles - np.rint(angles / (2 * np.pi)) * (2 * np.pi)).astype(np.float32)
        tables[name] = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(rope.amplitude)
    return tables
