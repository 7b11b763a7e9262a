"""What the attention and recurrent kernels must know of each layer, and the RoPE tables.

A full-attention layer keeps its keys and values in the blocks of a span's `block_table`.
Sliding-window and recurrent layers need only the latest positions. They use *hybrid blocks*, which
come from a second pool and are listed in the span's `hybrid_table`.

A sliding-window layer's hybrid block holds keys and values. A recurrent layer's holds the state
after the block's last computed token. A full block never changes, so sequences can share it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.span import Span
from trtgen.models.config import ModelConfig

NO_WINDOW = 2**30  # This is the window of a full-attention layer. No context is longer.


class Layer(NamedTuple):
    """The settings of one layer's attention or recurrent kernel."""

    config: ModelConfig  # The model's config, with this layer's own values filled in.
    scale: float  # The attention scores are multiplied by this.
    window: int  # The number of positions that a query sees, including its own.
    rope: str  # The name of the layer's RoPE table. See `rope_tables`.
    owner: int  # The index of the layer that writes this layer's KV cache, usually itself.
    kv_cache_dtype: str | None = None  # This is "int8" or "fp8" for a quantized KV cache.

    @property
    def uses_hybrid_blocks(self) -> bool:
        """Whether the layer uses hybrid blocks, as sliding-window and recurrent layers do."""
        return self.config.recurrent or self.window != NO_WINDOW

    def table(self, span: Span) -> Sequence[int]:
        """Return the span's block table for this kind of layer."""
        return span.hybrid_blocks if self.uses_hybrid_blocks else span.block_table


def layers_of(config: ModelConfig, kv_cache_dtype: str | None = None) -> list[Layer]:
    """Describe each layer of a model."""
    layers = []
    # A layer that shares a KV cache reads that of the latest earlier layer with the same window.
    owner_by_window = {}
    configs_and_scales = zip(config.each_layer, config.attention_scales, strict=True)
    for index, (layer_config, scale) in enumerate(configs_and_scales):
        is_sliding = index in config.sliding_layers
        window = config.sliding_window if is_sliding and config.sliding_window else NO_WINDOW
        if not layer_config.shares_kv:
            owner_by_window[window] = index
        layer = Layer(
            config=layer_config,
            scale=scale,
            window=window,
            rope="sliding_rope" if is_sliding and config.sliding_rope else "rope",
            owner=owner_by_window[window],
            kv_cache_dtype=kv_cache_dtype,
        )
        layers.append(layer)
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
        # Reduce the angles to [-pi, pi] in FP64, so that FP32 keeps their precision.
        angles = (angles - np.rint(angles / (2 * np.pi)) * (2 * np.pi)).astype(np.float32)
        tables[name] = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(rope.amplitude)
    return tables
