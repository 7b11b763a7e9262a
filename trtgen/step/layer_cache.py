"""What a layer remembers of earlier tokens: a class for each kind of cache.

Each class knows the layout of its memory, the kernels that use it on a GPU, and their reference.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.builder import FLOAT32, DType
from trtgen.kernels.attention.cache_dtypes import SCALE_BYTES
from trtgen.kernels.attention.planner import PagedAttention
from trtgen.kernels.attention.reference import Cache, Floats, attend
from trtgen.kernels.compile import Target
from trtgen.kernels.delta.planner import GatedDeltaRule
from trtgen.kernels.delta.reference import advance
from trtgen.kernels.delta.state import StateLayout
from trtgen.kernels.layers import NO_WINDOW, Layer
from trtgen.kernels.span import BLOCK_SIZE, Span, StepMode

Planner = PagedAttention | GatedDeltaRule
Lookup = Callable[[str], NDArray[Any]]  # It finds a weight, a cache or a buffer's rows by name.


class LayerCache(ABC):
    hybrid: bool  # Its blocks come from the second pool, which a span's `hybrid_table` lists.

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.config = layer.config

    @abstractmethod
    def block_bytes(self, itemsize: int) -> int:
        """Return this layer's share of one block."""

    @abstractmethod
    def offsets(self, num_bytes: int) -> dict[str, int]:
        """Return where each array that the kernels name starts, in a cache of this size."""

    @abstractmethod
    def planner_key(self) -> Hashable:
        """Layers with equal keys share a planner, and so share their work lists."""

    @abstractmethod
    def planner(self, dtype: DType, target: Target) -> Planner:
        """Make the object that plans this layer's kernel launches on a GPU."""

    @abstractmethod
    def run_reference(
        self, find: Lookup, spans: Sequence[Span], mode: StepMode, causal: bool
    ) -> Floats:
        """Add the step's tokens to the cache in NumPy, and return the result for each token."""


class FullAttentionCache(LayerCache):
    """The paged KV cache, with keys and values for every position.

    On a GPU, a quantized cache holds all keys' codes, all values' codes, and then their scales. On
    the CPU, each scale follows its codes.
    """

    hybrid = False

    def block_bytes(self, itemsize: int) -> int:
        if self.config.shares_kv:
            return 0
        head_dim = self.config.head_dim
        head_bytes = head_dim + SCALE_BYTES if self.layer.kv_cache_dtype else head_dim * itemsize
        return 2 * self.config.kv_heads * BLOCK_SIZE * head_bytes

    def offsets(self, num_bytes: int) -> dict[str, int]:
        if not self.layer.kv_cache_dtype or self.config.shares_kv:
            return {"keys": 0, "values": num_bytes // 2}
        num_blocks = num_bytes // self.block_bytes(itemsize=1)
        code_bytes = num_blocks * self.config.kv_heads * BLOCK_SIZE * self.config.head_dim
        return {"keys": 0, "values": code_bytes, "kv_scales": 2 * code_bytes}

    def planner_key(self) -> Hashable:
        return self.config.kv_heads, self.config.head_dim

    def planner(self, dtype: DType, target: Target) -> PagedAttention:
        return PagedAttention(self.config, dtype, target, self.layer.kv_cache_dtype)

    def run_reference(
        self, find: Lookup, spans: Sequence[Span], mode: StepMode, causal: bool
    ) -> Floats:
        qkv = _widened(find("qkv"))
        return attend(
            self.layer,
            spans,
            qkv.reshape(len(qkv), -1, self.config.head_dim),
            self.cos_sin(find),
            self.keys_and_values(find),
            _widened(find("layer.sinks.weight")) if self.config.sinks else None,
            causal=causal or mode == "mixed",
            last_keys=find("last_keys") if mode == "mixed" and not causal else None,
        )

    def cos_sin(self, find: Lookup) -> Floats | None:
        """Return each token's row of the RoPE table."""
        return find(self.layer.rope)[find("rope_rows")] if self.config.rope else None

    def keys_and_values(self, find: Lookup) -> Cache:
        """Return the CPU's cache, which may belong to an earlier layer."""
        cache = find(f"layers.{self.layer.owner}.cache")
        width = self.config.head_dim
        if self.layer.kv_cache_dtype:
            cache = cache.view(np.uint8)
            width += SCALE_BYTES
        return cache.reshape(2, self.config.kv_heads, -1, BLOCK_SIZE, width)


class SlidingWindowCache(FullAttentionCache):
    """Keys and values in blocks that a sequence gives back once they have left its window."""

    hybrid = True


class RecurrentStateCache(LayerCache):
    """A block is one FP32 state of the gated delta rule, which sums up all earlier tokens."""

    hybrid = True

    def block_bytes(self, itemsize: int) -> int:
        assert self.config.delta
        return FLOAT32.itemsize * StateLayout.of(self.config.delta).size

    def offsets(self, num_bytes: int) -> dict[str, int]:
        return {"states": 0}

    def planner_key(self) -> Hashable:
        return "recurrent"

    def planner(self, dtype: DType, target: Target) -> GatedDeltaRule:
        return GatedDeltaRule(self.config, dtype, target)

    def run_reference(
        self, find: Lookup, spans: Sequence[Span], mode: StepMode, causal: bool
    ) -> Floats:
        assert self.config.delta
        return advance(
            self.config.delta,
            spans,
            _widened(find("qkv")),
            find("gates"),
            _widened(find("layer.convolution.weight")),
            find("layer.cache").reshape(-1, StateLayout.of(self.config.delta).size),
            mode=mode,
        )


def cache_for(layer: Layer) -> LayerCache:
    if layer.config.recurrent:
        return RecurrentStateCache(layer)
    if layer.window != NO_WINDOW:
        return SlidingWindowCache(layer)
    return FullAttentionCache(layer)


def _widened(array: NDArray[Any]) -> NDArray[np.float32]:
    return array.astype(FLOAT32, copy=False)
