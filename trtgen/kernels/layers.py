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

from trtgen.kernels.span import BLOCK_SIZE, Span
from trtgen.models.config import ModelConfig

NO_WINDOW = 2**30


class Layer(NamedTuple):
    config: ModelConfig  # with this layer's values
    scale: float
    window: int  # the positions that a query sees, with its own
    rope: str  # the name of its angles
    owner: int  # the layer that writes the cache which this one reads

    @property
    def recent(self) -> bool:
        return self.config.recurrent or self.window != NO_WINDOW

    def table(self, span: Span) -> Sequence[int]:
        return span.hybrid_blocks if self.recent else span.block_table

    def block_bytes(self, itemsize: int) -> int:
        """Its part of a block. States are FP32."""
        if self.config.recurrent and self.config.delta:
            return 4 * self.config.delta.state_items
        heads = 0 if self.config.shares_kv else self.config.kv_heads
        return 2 * heads * BLOCK_SIZE * self.config.head_dim * itemsize


def layers_of(config: ModelConfig) -> list[Layer]:
    layers, owners = [], {}
    for index, (own, scale) in enumerate(
        zip(config.each_layer, config.attention_scales, strict=True)
    ):
        sliding = index in config.sliding_layers
        window = (sliding and config.sliding_window) or NO_WINDOW
        if not own.shares_kv:
            owners[window] = index
        rope = "sliding_rope" if sliding and config.sliding_rope else "rope"
        layers.append(Layer(own, scale, window, rope, owners[window]))
    return layers


class BlockBytes(NamedTuple):
    """The sizes of the two kinds of block, over all layers."""

    full: int
    recent: int = 0


def block_bytes(config: ModelConfig, itemsize: int) -> BlockBytes:
    sizes = [0, 0]
    for layer in layers_of(config):
        sizes[layer.recent] += layer.block_bytes(itemsize)
    return BlockBytes(*sizes)


def rope_tables(config: ModelConfig, max_context: int) -> dict[str, NDArray[np.float32]]:
    """Cosines and sines by position, and then those for long sequences, if they differ."""
    tables = {}
    for name, rope in config.ropes.items():
        sets = [rope.frequencies, rope.long_frequencies if rope.threshold else rope.frequencies]
        sets = sets[: 1 + (config.longrope_threshold < max_context)]
        angles = np.vstack([np.outer(np.arange(max_context), np.array(each)) for each in sets])
        angles = (angles - np.rint(angles / (2 * np.pi)) * (2 * np.pi)).astype(np.float32)
        tables[name] = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(rope.amplitude)
    return tables
