"""The decoder on the CPU: ONNX Runtime runs the plans, and NumPy the kernels between them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.cpu_pieces import Arrays, CpuPieces
from trtgen.graph.builder import FLOAT32
from trtgen.graph.inputs import Precision
from trtgen.graph.subgraphs import (
    bound_to,
    buffers,
    ending,
    layer_kinds,
    layer_subgraphs,
    row_bytes,
)
from trtgen.graph.tables import norm_tables
from trtgen.kernels.attention.reference import Floats, attend
from trtgen.kernels.delta.reference import advance
from trtgen.kernels.layers import layers_of, rope_tables
from trtgen.kernels.span import BLOCK_SIZE, Span, flatten
from trtgen.models.config import ModelConfig


class CpuDecoder:
    """With `gpu_forms`, it runs the very graphs that TensorRT gets, which is much slower."""

    def __init__(
        self,
        config: ModelConfig,
        precision: Precision,
        weights: Arrays,
        max_context: int,
        blocks: int,
        num_hybrid_blocks: int,
        gpu_lowering: bool = False,
    ) -> None:
        self._spec, self._gpu_lowering, self._layers = config, gpu_lowering, layers_of(config)
        self._angles, self._max_context = rope_tables(config, max_context), max_context
        self._kinds, self._weights = layer_kinds(config, precision), weights
        self._rows = [buffers(layer.config, precision) for layer in self._layers]
        self.kv_cache = [  # like the buffers, it takes memory once written
            np.zeros(
                layer.block_bytes(4) // 4 * (num_hybrid_blocks if layer.recent else blocks), FLOAT32
            )
            for layer in self._layers
        ]
        tables = norm_tables(config, precision, weights) if gpu_lowering else {}
        self._pieces = CpuPieces(config, precision, {**weights, **tables}, row_bytes(*self._rows))

    def forward(self, spans: Sequence[Span]) -> Floats:
        """The logits of the tokens that are sampled after. The next call overwrites them."""
        for _ in self.hidden_states(spans):
            pass
        rows = sum(span.num_samples for span in spans)
        pieces = ending(rows if self._gpu_lowering else None, self._spec.layers, select=True)
        for piece, layer in pieces if rows else ():
            self._pieces.run(piece, layer, rows)
        return self._buffer("logits", rows)

    def hidden_states(self, spans: Sequence[Span]) -> Iterator[Floats]:
        """Run the layers, and yield the embedding and then each one's output."""
        flat, run = flatten(spans), self._pieces.run
        for name, values in flat._asdict().items():
            self._buffer(name, len(values))[:] = values
        count = len(flat.tokens)
        later = np.repeat([span.long_rope for span in spans], [len(span.tokens) for span in spans])
        places = later * self._max_context + flat.positions
        angles = {name: table[places] for name, table in self._angles.items()}

        size = count if self._gpu_lowering else None
        run(layer_subgraphs(size)[0], -1, count)
        yield self._buffer("residual.0", count)
        for index, kind in enumerate(self._kinds):
            _, qkv, mlp = layer_subgraphs(size, kind)
            run(qkv, index, count)
            mixed = self._mixed(index, spans, count, angles)
            with np.errstate(over="ignore"):
                self._buffer("attended", count, index)[:] = mixed.reshape(count, -1)
            run(mlp, index, count)
            yield self._buffer(bound_to("output", index, len(self._kinds)), count)

    def _mixed(self, index: int, spans: Sequence[Span], count: int, angles: Arrays) -> Floats:
        config = (layer := self._layers[index]).config
        qkv = self._buffer("qkv", count, index).astype(FLOAT32, copy=False)

        def weight(module: str) -> Floats:
            return self._weights[f"layers.{index}.{module}.weight"].astype(FLOAT32, copy=False)

        if config.recurrent and config.delta:
            states = self.kv_cache[index].reshape(-1, config.delta.state_items)
            gates = self._buffer("gates", count, index)
            return advance(config.delta, spans, qkv, gates, weight("convolution"), states)
        cache = self.kv_cache[layer.owner].reshape(
            2, config.kv_heads, -1, BLOCK_SIZE, config.head_dim
        )
        qkv, sinks = (
            qkv.reshape(count, -1, config.head_dim),
            weight("sinks") if config.sinks else None,
        )
        return attend(layer, spans, qkv, angles.get(layer.rope), cache, sinks)

    def _buffer(self, name: str, count: int, layer: int = 0) -> NDArray[Any]:
        dtype, row = self._rows[layer][name]
        return np.ndarray((count, *row), dtype, self._pieces.buffers[name])
