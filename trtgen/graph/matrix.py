"""A stored matrix in a graph, whether it is in the engine's precision or in 8 bits."""

from dataclasses import dataclass

from trtgen.graph import int8
from trtgen.graph.builder import FLOAT32, DType, Value
from trtgen.graph.inputs import Stored, scales_of


@dataclass(frozen=True)
class Matrix:
    stored: Value
    size: tuple[int, int]  # [out, in]
    dtype: DType  # the engine's
    scales: Value | None = None  # of the rows, if it is in 8 bits

    def pieces(self, count: int) -> list[Value]:
        """Its columns in equal pieces, before any scale. In 8 bits they come in fours."""
        if self.scales:
            words = self.stored.split(1, self.size[1] // int8.PER_WORD, count // int8.PER_WORD)
            return [
                piece
                for quarter in zip(*map(int8.quarters, words), strict=True)
                for piece in quarter
            ]
        return self.stored.split(1, self.size[1], count)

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
        rows, scales = self.stored.take(indices), self.scales and self.scales.take(indices)
        return Matrix(rows, self.size, FLOAT32, scales).widened().cast(FLOAT32)


def matrices_of(
    weights: dict[str, Value], tensors: dict[str, Stored], dtype: DType
) -> dict[str, Matrix]:
    """By the names of their modules."""
    matrices = {}
    for name, (_, (rows, *columns)) in tensors.items():
        if columns and name.endswith(".weight"):
            scales = weights.get(scales_of(name))
            size = rows, columns[0] * (int8.PER_WORD if scales else 1)
            matrices[name.removesuffix(".weight")] = Matrix(weights[name], size, dtype, scales)
    return matrices
