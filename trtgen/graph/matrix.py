"""A stored matrix in a graph, whether it is in the engine's precision or in 8 bits."""

from dataclasses import dataclass, replace

from trtgen.graph import int8
from trtgen.graph.builder import FLOAT32, DType, Value


@dataclass(frozen=True)
class Matrix:
    stored: Value
    size: tuple[int, int]  # [out, in]
    dtype: DType  # the engine's
    scales: Value | None = None  # of the rows, if it is in 8 bits

    def pieces(self, count: int) -> list[Value]:
        """Its columns in equal pieces, before any scale. In 8 bits there must be four."""
        return (
            int8.quarters(self.stored) if self.scales else self.stored.split(1, self.size[1], count)
        )

    def scaled(self, rows: Value) -> Value:
        return rows * self.scales if self.scales else rows

    def widened(self) -> Value:
        """In the engine's precision. From 8 bits that takes a copy, in working memory."""
        if not self.scales:
            return self.stored
        first, *rest = (self.scaled(q.cast(FLOAT32)).cast(self.dtype) for q in self.pieces(4))
        return first.concat(1, *rest)

    def take(self, indices: Value) -> Value:
        """Some of its rows, in FP32."""
        rows = replace(self, stored=self.stored.take(indices), dtype=FLOAT32)
        return (
            replace(rows, scales=self.scales and self.scales.take(indices)).widened().cast(FLOAT32)
        )
