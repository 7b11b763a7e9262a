"""A stored matrix in a graph. TensorRT reads those in the engine's precision or in INT8."""

from collections.abc import Mapping
from dataclasses import dataclass

from trtgen.graph import int8
from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.packing import Packing


@dataclass(frozen=True)
class Matrix:
    parts: Mapping[str, Value]
    size: tuple[int, ...]  # [out, in]
    packing: Packing | None = None

    @property
    def stored(self) -> Value:
        return self.parts["weight"]

    def pieces(self, count: int) -> list[Value]:
        """Its columns in equal pieces, before any scale. In 8 bits they come in fours."""
        if self.packing:
            words = self.stored.split(1, self.size[1] // int8.PER_WORD, count // int8.PER_WORD)
            return [
                piece
                for quarter in zip(*map(int8.quarters, words), strict=True)
                for piece in quarter
            ]
        return self.stored.split(1, self.size[1], count)

    def halves(self) -> list["Matrix"]:
        """Its upper and lower rows, unless it is packed."""
        n, k = self.size
        return [Matrix({"weight": rows}, (n // 2, k)) for rows in self.stored.split(0, n, 2)]

    def scaled(self, rows: Value) -> Value:
        return rows * self.parts["scales"] if self.packing else rows

    def take(self, indices: Value) -> Value:
        """Some of its rows, in FP32."""
        rows = Matrix({n: x.take(indices) for n, x in self.parts.items()}, self.size, self.packing)
        if not self.packing:
            return rows.stored.cast(FLOAT32)
        first, *rest = (rows.scaled(quarter.cast(FLOAT32)) for quarter in rows.pieces(4))
        return first.concat(1, *rest)
