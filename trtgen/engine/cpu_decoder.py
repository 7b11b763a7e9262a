"""The decoder on the CPU: ONNX Runtime runs the pieces, and NumPy the attention between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.backends.ort import Session
from trtgen.graph.inputs import Precision
from trtgen.graph.pieces import (
    MAX_TOKENS,
    Piece,
    body_pieces,
    bound_to,
    buffers,
    ending,
    piece_graph,
)
from trtgen.graph.tables import norm_tables
from trtgen.kernels.attention.layers import layers_of, rotary_angles
from trtgen.kernels.attention.reference import Floats, attend
from trtgen.kernels.span import BLOCK_SIZE, Span, flatten
from trtgen.models.spec import Spec


class CpuDecoder:
    """With `gpu_forms`, it runs the very graphs that TensorRT gets, which is much slower."""

    def __init__(
        self,
        spec: Spec,
        precision: Precision,
        weights: Mapping[str, NDArray[Any]],
        max_context: int,
        blocks: int,
        gpu_forms: bool = False,
    ) -> None:
        self._spec, self._gpu_forms, self._layers = spec, gpu_forms, layers_of(spec)
        self._angles, self._max_context = rotary_angles(spec, max_context), max_context
        size = spec.layers, 2, spec.kv_heads, blocks, BLOCK_SIZE, spec.head_dim
        self.kv_cache = np.zeros(size, np.float32)  # like all below, it takes memory once written
        self._arrays = arrays = {
            **weights,
            **(norm_tables(spec, precision.quantized, weights) if gpu_forms else {}),
            **{
                n: np.zeros(b.shape, b.dtype)
                for n, b in buffers(spec, precision, MAX_TOKENS).items()
            },
            **{name: np.zeros(MAX_TOKENS, np.int32) for name in ("tokens", "positions", "rows")},
        }

        @cache
        def session(piece: Piece) -> Session:
            return Session(piece_graph(spec, precision, piece))

        @lru_cache(maxsize=8 * spec.layers)
        def bound(piece: Piece, layer: int, tokens: int) -> Callable[[], None]:
            return session(piece).bind(
                lambda name: arrays[bound_to(name, layer, spec.layers)].ctypes.data, tokens
            )

        self._bound = bound

    def forward(self, spans: Sequence[Span]) -> Floats:
        """The logits of the tokens that are sampled after. The next call overwrites them."""
        for _ in self.hidden_states(spans):
            pass
        rows = sum(span.samples for span in spans)
        pieces = ending(rows if self._gpu_forms else None, self._spec.layers, select=True)
        for piece, layer in pieces if rows else ():
            self._bound(piece, layer, rows)()
        return self._arrays["logits"][:rows]

    def hidden_states(self, spans: Sequence[Span]) -> Iterator[Floats]:
        """Run the layers, and yield the embedding and then each one's output."""
        spec, arrays, flat = self._spec, self._arrays, flatten(spans)
        for name, values in flat._asdict().items():
            arrays[name][: len(values)] = values
        count = len(flat.tokens)
        later = np.repeat([span.long for span in spans], [len(span.tokens) for span in spans])
        places = later * self._max_context + flat.positions
        angles = {name: table[places] for name, table in self._angles.items()}
        projected = arrays["qkv"][:count].reshape(count, -1, spec.head_dim)

        embedding, qkv, mlp = body_pieces(count if self._gpu_forms else None)
        self._bound(embedding, -1, count)()
        yield arrays["residual.0"][:count]
        for index, layer in enumerate(self._layers):
            self._bound(qkv, index, count)()
            wide, kv_cache = projected.astype(np.float32, copy=False), self.kv_cache[index]
            attended = attend(spec, layer, spans, wide, angles.get(layer.rope), kv_cache)
            with np.errstate(over="ignore"):
                arrays["attended"][:count] = attended.reshape(count, -1)
            self._bound(mlp, index, count)()
            yield arrays[bound_to("output", index, spec.layers)][:count]
