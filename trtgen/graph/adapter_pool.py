"""The memory for served LoRA adapters: which matrices they change, and where A and B lie.

The pool consists of pages. A page has PAGE_RANK ranks of every matrix of every layer, so an adapter
is a run of whole pages, and one of a low rank takes less time to copy and to apply. The pool has
a number of slots, each with enough pages for the largest rank.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from trtgen.graph.builder import DType
from trtgen.models.config import ModelConfig

PAGE_RANK = 16  # The least inner size of a matmul on the tensor cores.
# These are adapted if a layer has them. The last three are for Gemma 4's per-layer embedding.
PLAIN_MATRICES = "out", "down", "input_projection", "input_gate", "input_out"


class AdaptedMatrix(NamedTuple):
    """A layer's matmul. Each segment of its outputs, such as the keys, has an A of its own."""

    in_features: int
    segments: tuple[int, ...]  # The number of outputs of each segment.
    modules: tuple[str, ...]  # The layer's weights that are stacked to give its matrix.

    @property
    def out_features(self) -> int:
        return sum(self.segments)


def adapted_matrices(config: ModelConfig) -> dict[str, AdaptedMatrix]:
    """List the matmuls that an adapter can change in a layer with this config."""
    shapes = replace(config, layers=1).weight_shapes()
    hidden = config.hidden
    matrices = {"qkv": AdaptedMatrix(hidden, tuple(config.qkv_parts.values()), ("qkv",))}
    if config.recurrent and config.delta:
        halves = (config.delta.value_heads,) * 2
        matrices["delta_gates"] = AdaptedMatrix(hidden, halves, ("delta_gates",))
    if config.intermediate:
        modules = ("gate", "up") if config.gated else ("up",)
        segments = (config.intermediate,) * len(modules)
        matrices["_".join(modules)] = AdaptedMatrix(hidden, segments, modules)
    for module in PLAIN_MATRICES:
        if shape := shapes.get(f"layers.0.{module}.weight"):
            matrices[module] = AdaptedMatrix(shape[1], shape[:1], (module,))
    return matrices


class PageLayout:
    """Where each matrix's A and B lie within a page.

    For each adapted matrix, such as `layers.0.qkv`, a page holds two tensors.

    lora_a   [segments, PAGE_RANK, in_features]
    lora_b   [PAGE_RANK, out_features]: B, transposed and multiplied by LoRA's scale
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.matrices = {
            f"layers.{index}.{name}": matrix
            for index, layer in enumerate(config.each_layer)
            for name, matrix in adapted_matrices(layer).items()
        }
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, matrix in self.matrices.items():
            self._shapes[f"{name}.lora_a"] = len(matrix.segments), PAGE_RANK, matrix.in_features
            self._shapes[f"{name}.lora_b"] = PAGE_RANK, matrix.out_features

        # These count elements. Every size is a multiple of PAGE_RANK, so all tensors are aligned.
        self.offsets: dict[str, int] = {}
        self.page_size = 0
        for name, shape in self._shapes.items():
            self.offsets[name] = self.page_size
            self.page_size += math.prod(shape)

    def weights_of(self, name: str) -> list[str]:
        """Name the model's weights that are stacked to give an adapted matrix."""
        layer, _, _ = name.rpartition(".")
        return [f"{layer}.{module}.weight" for module in self.matrices[name].modules]

    def tensors_in(self, pages: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """View an array of [pages, page_size] as its tensors, each with the pages as first axis."""
        tensors = {}
        for name, shape in self._shapes.items():
            start = self.offsets[name]
            tensors[name] = pages[:, start : start + math.prod(shape)].reshape(-1, *shape)
        return tensors


class AdapterPool(NamedTuple):
    layout: PageLayout
    dtype: DType
    num_slots: int
    pages_per_slot: int

    @property
    def num_pages(self) -> int:
        return self.num_slots * self.pages_per_slot

    @property
    def page_bytes(self) -> int:
        return self.layout.page_size * self.dtype.itemsize

    @property
    def num_bytes(self) -> int:
        return self.num_pages * self.page_bytes


def pages_for(rank: int) -> int:
    return math.ceil(rank / PAGE_RANK)
