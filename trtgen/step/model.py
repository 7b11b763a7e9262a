"""A model as a step runs it: its subgraphs, its caches, and the names of its memory.

Ops refer to memory by name, and an executor keeps the memory behind each name. A subgraph or a
kernel uses local names, such as `layer.qkv.weight`, so that all layers can share it.
`Model.resolve` turns a local name into a global one, such as `drafter.layers.0.qkv.weight`.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.adapter_pool import AdapterPool
from trtgen.graph.calls import Lowered
from trtgen.graph.inputs import Precision, matrix_shapes
from trtgen.graph.packing import Stored
from trtgen.graph.subgraphs import MAX_TOKENS, Subgraph, activation_rows, layer_kinds
from trtgen.graph.tables import norm_tables
from trtgen.graph.writer import lower_subgraph
from trtgen.kernels.compile import Target
from trtgen.kernels.layers import BlockBytes, layers_of, rope_tables
from trtgen.models.config import ModelConfig
from trtgen.step.layer_cache import Planner, cache_for

Arrays = Mapping[str, NDArray[Any]]

DRAFTER = "drafter."  # This is the prefix of the drafter's global names. The target's have none.
PROPOSAL = "proposal."  # This is the prefix of the inputs of a pass that proposes drafts.
TOKEN_CACHE = DRAFTER + "token_cache"  # The n-gram drafter keeps token ids in paged blocks.
# These describe the tokens of a pass, and belong to no model. "count" is their number.
PASS_INPUTS = {
    "tokens",
    "positions",
    "rows",
    "count",
    "block_tables",
    "hybrid_tables",
    "adapter_tiles",
}


class ModelWeights(NamedTuple):
    """An engine's weights, in the precision in which an executor will run them."""

    config: ModelConfig
    precision: Precision
    arrays: Arrays
    # A GPU needs subgraphs that are lowered for one number of tokens. A CPU runs them too, slowly.
    static_shapes: bool = True


class Model:
    """A decoder. A draft head overrides `lower`, `rows` and `constants` to add its subgraphs."""

    def __init__(
        self,
        weights: ModelWeights,
        target: "Model | None" = None,
        kv_cache_dtype: str | None = None,
    ) -> None:
        """Set up a model on its weights.

        A drafter's model names its `target`, and can use the target's memory as `target.*`.

        It also has the target's `kv_cache_dtype`, which is "int8" or "fp8" for a quantized cache.
        """
        self.config = weights.config
        self.precision = weights.precision
        self.weights = weights.arrays
        self.matrix_shapes = matrix_shapes(self.config)
        self.static_shapes = weights.static_shapes
        self.target = target
        self.prefix = DRAFTER if target else ""
        self.kv_cache_dtype: str | None = target.kv_cache_dtype if target else kv_cache_dtype
        self.caches = [cache_for(layer) for layer in layers_of(self.config, self.kv_cache_dtype)]
        self.layer_kinds = layer_kinds(self.config, self.precision)
        self.adapter_pool: AdapterPool | None = None  # A target that serves LoRA adapters has one.
        self._longrope_threshold = self.config.longrope_threshold
        self.mrope_axes: list[int] = []  # A vision encoder sets these. See `EncoderConfig`.
        self._kept_outputs: set[int] = set()
        self._planners: dict[Hashable, Planner] = {}

    def subgraph(self, kind: str, num_tokens: int, layer: int = 0) -> Subgraph:
        """Name the subgraph that this layer shares with all layers of its kind."""
        return Subgraph(kind, num_tokens if self.static_shapes else None, self.layer_kinds[layer])

    def lower(self, subgraph: Subgraph) -> Lowered:
        return lower_subgraph(self.config, self.precision, subgraph)

    def rows(self, layer: int) -> dict[str, Stored]:
        """Return one token's row of each buffer that passes between a layer's ops."""
        return activation_rows(self.caches[layer].config, self.precision)

    def constants(self, max_context: int) -> Arrays:
        """Compute the inputs that follow from the weights and the config."""
        tables: dict[str, NDArray[Any]] = rope_tables(self.config, max_context)
        if self.mrope_axes:  # Each token of a step gets a spare row behind those of the positions.
            tables["rope"] = np.pad(tables["rope"], [(0, MAX_TOKENS), (0, 0)])
            column_axes = self.mrope_axes * 2  # The cosines' axes, and then the same for the sines.
            tables["mrope_axes"] = np.array([*column_axes, max_context], np.int32)
        if self.static_shapes:
            tables |= norm_tables(self.config, self.precision, self.weights)
        return tables

    def longrope_offset(self, max_context: int) -> int:
        """Return where the RoPE table's rows start for sequences past the LongRoPE threshold."""
        return max_context if self._longrope_threshold < max_context else 0

    def planner(self, layer: int, gpu: Target) -> Planner:
        cache = self.caches[layer]
        key = cache.planner_key()
        if key not in self._planners:
            self._planners[key] = cache.planner(self.precision.dtype, gpu)
        return self._planners[key]

    def planners(self, gpu: Target) -> list[Planner]:
        return list(dict.fromkeys(self.planner(index, gpu) for index in range(len(self.caches))))

    def is_hybrid(self, layer: int) -> bool:
        """Whether a layer's blocks come from the second pool. A drafter keeps every position."""
        return self.caches[layer].hybrid and not self.target

    def block_bytes(self, itemsize: int) -> BlockBytes:
        full = hybrid = 0
        for index, cache in enumerate(self.caches):
            if self.is_hybrid(index):
                hybrid += cache.block_bytes(itemsize)
            else:
                full += cache.block_bytes(itemsize)
        return BlockBytes(full, hybrid)

    def keep_output(self, layer: int) -> str:
        """Give a layer's output a buffer of its own, and return the name that a drafter reads.

        The embedding counts as layer -1. Call this before any op runs.
        """
        self._kept_outputs.add(layer)
        return f"target.{self._output_of(layer)}"

    def buffer_rows(self) -> Iterator[tuple[str, int]]:
        """Yield the global name of each buffer that a layer uses, with one token's bytes there."""
        for layer in range(len(self.caches)):
            for name, row in self.rows(layer).items():
                if name not in PASS_INPUTS:
                    yield self.resolve(name, layer), row.size
        for turn in range(2):  # The lm_head needs these even if every layer's output is kept.
            yield f"{self.prefix}residual.{turn}", self.rows(0)["residual"].size

    def resolve(self, name: str, layer: int, proposal: bool = False) -> str:
        """Turn a local name, as one layer uses it, into a global name."""
        if name in PASS_INPUTS:
            return self._pass_input(name, proposal)
        scope, _, rest = name.partition(".")
        match scope:
            case "target":
                return rest
            case "logits" | "work":  # Ops run one after another, so all models share these.
                return name
            case "layer" | "again":
                name = f"layers.{layer}.{rest}"
            case "next":  # What the last layer computes with this weight is not used.
                name = f"layers.{(layer + 1) % len(self.caches)}.{rest}"
            case "residual" if not rest:
                name = self._output_of(layer - 1)
            case "output":
                name = self._output_of(layer)
        return self.prefix + name

    def _pass_input(self, name: str, proposal: bool) -> str:
        if self.target and name == "hybrid_tables":
            name = "block_tables"
        if proposal:
            return PROPOSAL + name
        return DRAFTER + name if self.target and name == "tokens" else name

    def _output_of(self, layer: int) -> str:
        """Name the buffer for a layer's output. Two buffers take turns, unless it is kept."""
        return f"kept_output.{layer}" if layer in self._kept_outputs else f"residual.{layer % 2}"
