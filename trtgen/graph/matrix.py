"""A weight matrix as inputs of a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from trtgen.graph import int8
from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.packing import Packing


@dataclass(frozen=True)
class Matrix:
    """The tensors that store one matrix.

    The methods serve plain and INT8 matrices. Only our own kernel reads other packings.
    """

    # The keys are "weight", and for a quantized matrix "scales", "zeros" and "order".
    tensors: Mapping[str, Value]
    shape: tuple[int, ...]  # [out_features, in_features], before packing
    packing: Packing | None = None

    @property
    def weight(self) -> Value:
        return self.tensors["weight"]

    def split_columns(self, count: int) -> list[Value]:
        """Cut the columns into equal slices, unscaled. For INT8, `count` is a multiple of four."""
        num_columns = self.shape[1]
        if not self.packing:
            return self.weight.split(1, num_columns, count)
        word_slices = self.weight.split(1, num_columns // int8.PER_WORD, count // int8.PER_WORD)
        quarters = [int8.quarters(words) for words in word_slices]
        return [of_slice[index] for index in range(int8.PER_WORD) for of_slice in quarters]

    def row_halves(self) -> list["Matrix"]:
        """Return the upper and the lower half of a matrix that is not quantized."""
        n, k = self.shape
        return [Matrix({"weight": rows}, (n // 2, k)) for rows in self.weight.split(0, n, 2)]

    def apply_scales(self, rows: Value) -> Value:
        """Multiply each of `rows` by the scale of the matrix's row, if the matrix has scales."""
        return rows * self.tensors["scales"] if self.packing else rows

    def lookup(self, indices: Value) -> Value:
        """Gather rows in FP32, as an embedding does."""
        gathered = {part: tensor.take(indices) for part, tensor in self.tensors.items()}
        rows = replace(self, tensors=gathered)
        if not self.packing:
            return rows.weight.cast(FLOAT32)
        quarters = rows.split_columns(int8.PER_WORD)
        first, *rest = (rows.apply_scales(quarter.cast(FLOAT32)) for quarter in quarters)
        return first.concat(1, *rest)
