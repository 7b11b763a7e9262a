"""The memory behind a step's names on the CPU, and running a model's ops in it."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trtgen.executor.cpu.subgraphs import CpuSubgraph
from trtgen.graph.builder import FLOAT32
from trtgen.graph.subgraphs import MAX_TOKENS
from trtgen.kernels.lora.tiles import TILE_WORDS, adapter_tiles, max_tiles
from trtgen.kernels.span import BLOCK_SIZE, Span, flatten
from trtgen.step.image_ops import image_input_words
from trtgen.step.model import DRAFTER, PROPOSAL, TOKEN_CACHE, Model
from trtgen.step.ops import KernelOp, ModelOp, RunSubgraph
from trtgen.step.stages import StepStages


class CpuMemory:
    """The weights, buffers and caches of a step's models, by name.

    Buffers and caches start as untouched zeros, so they take memory only once written.
    """

    def __init__(
        self, stages: StepStages, max_context: int, num_blocks: int, num_hybrid_blocks: int
    ) -> None:
        self._max_context = max_context
        self.arrays: dict[str, NDArray[Any]] = {}
        for model in stages.models:
            self._add_model(model, num_blocks, num_hybrid_blocks)
        for name, row_bytes in stages.buffer_row_bytes().items():
            self.arrays[name] = np.zeros(MAX_TOKENS * row_bytes, np.uint8)
        for name in ("tokens", "positions", "rows"):
            self.arrays[name] = np.zeros(MAX_TOKENS, np.int32)
            self.arrays[PROPOSAL + name] = np.zeros(MAX_TOKENS, np.int32)
        self.arrays[DRAFTER + "tokens"] = np.zeros(MAX_TOKENS, np.int32)
        self.arrays[TOKEN_CACHE] = np.zeros((num_blocks, BLOCK_SIZE), np.int32)
        self._image_inputs = image_input_words(stages.encoder.config) if stages.encoder else {}
        for name, num_words in self._image_inputs.items():
            self.arrays[name] = np.zeros(MAX_TOKENS * num_words, np.int32)
        if pool := stages.target.adapter_pool:
            num_words = max_tiles(MAX_TOKENS, pool.num_slots) * TILE_WORDS
            self.arrays["adapter_tiles"] = np.zeros(num_words, np.int32)

        self._subgraph = cache(CpuSubgraph)
        num_layers = sum(len(model.caches) for model in stages.models)
        self._bound = lru_cache(maxsize=8 * num_layers + 64)(self._bind)
        self._rows = cache(lambda model, layer: model.rows(layer))

    def write_inputs(self, spans: Sequence[Span], prefix: str = "") -> None:
        flat = flatten(spans)
        self.arrays[prefix + "tokens"][: len(flat.tokens)] = flat.tokens
        self.arrays[prefix + "positions"][: len(flat.positions)] = flat.positions
        if not prefix:  # `accept` writes the rows of a proposal.
            self.arrays["rows"][: len(flat.rows)] = flat.rows
            for name in self._image_inputs:
                self.arrays[name].fill(0)
        if not prefix and "adapter_tiles" in self.arrays:
            words = adapter_tiles(spans)
            self.arrays["adapter_tiles"][: len(words)] = words
            self.arrays["adapter_tiles"][len(words) :] = 0

    def run(self, op: ModelOp, spans: Sequence[Span]) -> None:
        if isinstance(op, RunSubgraph):
            parts = self._bound(op) if op.num_tokens else []
            for part in parts:
                part()
            return
        assert isinstance(op, KernelOp)
        if (
            op.model.target
        ):  # A drafter keeps every position, in the main block table, with plain RoPE.
            spans = [replace(span, hybrid_table=None, rope_offset=0) for span in spans]
        num_tokens = sum(len(span.tokens) for span in spans)

        def find(name: str) -> NDArray[Any]:
            if name == "rope_rows":
                return self._rope_rows(op, spans)
            return self._find(op, num_tokens, name)

        op.run_reference(find, spans)

    def free_caches(self) -> None:
        """Replace each layer's cache by untouched zeros. Each step looks it up by name."""
        for name, array in self.arrays.items():
            if name.endswith(".cache"):
                self.arrays[name] = np.zeros(array.shape, array.dtype)

    def rows_of(self, name: str, num_rows: int, width: int) -> NDArray[np.float32]:
        """View the first rows of an FP32 buffer. The next step overwrites them."""
        return np.ndarray((num_rows, width), FLOAT32, self.arrays[name])

    def _add_model(self, model: Model, num_blocks: int, num_hybrid_blocks: int) -> None:
        own = {**model.weights, **model.constants(self._max_context)}
        for index, layer_cache in enumerate(model.caches):
            count = num_hybrid_blocks if model.is_hybrid(index) else num_blocks
            num_items = count * layer_cache.block_bytes(FLOAT32.itemsize) // FLOAT32.itemsize
            own[f"layers.{index}.cache"] = np.zeros(num_items, FLOAT32)
        self.arrays |= {model.prefix + name: array for name, array in own.items()}

    def _bind(self, op: RunSubgraph) -> list[Callable[[], None]]:
        subgraph = self._subgraph(op.model, op.subgraph)
        return subgraph.bind(partial(self._find, op, op.num_tokens), op.num_tokens)

    def _find(self, op: ModelOp, num_tokens: int, name: str) -> NDArray[Any]:
        """Return a weight or a cache whole, and a buffer as a row for each token."""
        array = self.arrays[op.resolve(name)]
        layer = op.layer if op.layer in range(len(op.model.caches)) else 0
        row = self._rows(op.model, layer).get(name)
        return np.ndarray((num_tokens, *row.shape), row.dtype, array) if row else array

    def _rope_rows(self, op: ModelOp, spans: Sequence[Span]) -> NDArray[Any]:
        offset = op.model.longrope_offset(self._max_context)
        offsets = [offset if span.long_rope else span.rope_offset for span in spans]
        lengths = [len(span.tokens) for span in spans]
        positions = self.arrays[op.resolve("positions")][: sum(lengths)]
        return np.asarray(positions + np.repeat(offsets, lengths))
