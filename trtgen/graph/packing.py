"""How a quantized matrix lies in memory.

A row is a run of words, and a word holds a code from each of the row's equal slices. So one shift
turns a tile of words into a tile of neighbouring columns.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trtgen.graph import int8
from trtgen.graph.builder import DTYPES, DType
from trtgen.models.quantized.packed import VALUES, Kind, Packed, unpack

GRAIN = 32  # columns. Groups and slices are multiples of this.
PER_WORD = {"int8": int8.PER_WORD, "uint4": 4, "e2m1": 4, "uint8": 2, "e4m3": 2}

Parts = Mapping[str, NDArray[Any]]


class Stored(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Packing:
    """The matrix's parts are `weight` and `scales`, and if it needs them `zeros` and `order`."""

    kind: Kind | Literal["int8"]  # see int8.py for that one
    group: int = 0  # the columns that share a scale, unless a whole row does
    scales: str = "float32"  # their dtype
    zero: int | None = 0  # the zero point, unless each group has its own
    # If the groups are scattered or of odd sizes: the number of columns once they are sorted by
    # group and each group is padded. `order` then lists their inputs.
    ordered: int = 0

    @classmethod
    def of(cls, matrix: Packed) -> Self:
        """The smallest that keeps every value."""
        lowest, sizes = int(matrix.zeros.min()), np.bincount(matrix.groups)
        zero = lowest if lowest == matrix.zeros.max() else None
        if len(sizes) == 1:
            return cls(matrix.kind, zero=zero)
        group, scales = -(-int(sizes.max()) // GRAIN) * GRAIN, matrix.scales
        with np.errstate(over="ignore"):
            exact = (n for n in ("bfloat16", "float16") if (scales.astype(n) == scales).all())
            dtype = next(exact, "float32")
        in_order = (matrix.groups == np.arange(len(matrix.groups)) // group).all()
        return cls(matrix.kind, group, dtype, zero, 0 if in_order else len(sizes) * group)

    @property
    def per_word(self) -> int:
        return PER_WORD[self.kind]

    def words(self, columns: int) -> int:
        """In a row."""
        if self.kind == "int8":
            return columns // self.per_word
        return -(-(self.ordered or columns) // (self.per_word * GRAIN)) * GRAIN

    def groups(self, columns: int) -> int:
        return -(-self.words(columns) * self.per_word // self.group) if self.group else 1

    def tensors(self, rows: int, columns: int) -> dict[str, Stored]:
        word, size = "int32" if self.kind == "int8" else "int16", (rows, self.groups(columns))
        parts = {"weight": Stored(np.dtype(word), (rows, self.words(columns)))}
        parts["scales"] = Stored(DTYPES[self.scales], size)
        if self.zero is None:
            parts["zeros"] = Stored(np.dtype(np.uint8), size)
        if self.ordered:
            parts["order"] = Stored(np.dtype(np.int32), (self.ordered,))
        return parts

    def pack(self, matrix: Packed) -> Parts:
        """The parts for a matrix, or for some of its rows."""
        rows, columns, bits = len(matrix.codes), len(matrix.groups), 16 // self.per_word
        parts = {n: np.zeros(t.shape, t.dtype) for n, t in self.tensors(rows, columns).items()}
        used = int(matrix.groups.max()) + 1
        for name in parts.keys() & {"scales", "zeros"}:
            parts[name][:, :used] = getattr(matrix, name)[:, :used]
        codes = unpack(matrix.codes, bits)[:, :columns]
        if self.ordered:
            parts["order"][:], real = _sorted_by_group(matrix.groups, self.group)
            nothing = matrix.zeros[:, :used].repeat(self.group, axis=1)
            codes = np.where(real, codes.take(parts["order"], axis=1), nothing)
        words = parts["weight"].view(np.uint16)
        for place in range(self.per_word):
            own = codes[:, place * words.shape[1] :][:, : words.shape[1]]
            words[:, : own.shape[1]] |= own.astype(np.uint16) << place * bits
        return parts

    def widen(self, parts: Parts, columns: int, rows: slice = slice(None)) -> NDArray[np.float32]:
        """The matrix that was packed."""
        places = np.unique(parts["order"], return_index=True)[1] if self.ordered else slice(columns)
        return self.stored_values(parts, rows)[:, places]

    def stored_values(self, parts: Parts, rows: slice) -> NDArray[np.float32]:
        """With the columns as they are sorted and padded."""
        words, scales = parts["weight"][rows], parts["scales"][rows].astype(np.float32)
        if self.kind == "int8":
            return int8.unpack(words, scales)
        bits, table = 16 // self.per_word, VALUES[self.kind]
        codes = [(words >> at).astype(np.uint8) & len(table) - 1 for at in range(0, 16, bits)]
        spare = scales.shape[1] * self.group - words.shape[1] * self.per_word
        codes.append(np.zeros((len(words), max(spare, 0)), np.uint8))
        values = table.take(np.hstack(codes)).reshape(*scales.shape, -1)
        values -= parts["zeros"][rows, :, None] if self.zero is None else self.zero
        values *= scales[:, :, None]
        return values.reshape(len(words), -1)


INT8 = Packing("int8")


def _sorted_by_group(groups: NDArray[np.int32], size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The columns, and which of them are no padding. That repeats an earlier column."""
    counts, places = np.bincount(groups)[:, None], np.arange(size)
    ends = np.cumsum(counts)[:, None]
    ranks = np.minimum(ends - counts + places, ends - 1)
    return np.argsort(groups, kind="stable")[ranks.ravel()], (places < counts).ravel()
