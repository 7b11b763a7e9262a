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
from trtgen.models.quantized.arrays import Bytes, blocks, cast, unpack
from trtgen.models.quantized.packed import VALUES, Kind, Packed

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
        dtype = "bfloat16" if not (scales.view(np.uint32) << 16).any() else "float32"
        if dtype == "float32" and (cast(cast(scales, np.float16)) == scales).all():
            dtype = "float16"
        in_order = (matrix.groups == np.arange(len(matrix.groups)) // group).all()
        return cls(matrix.kind, group, dtype, zero, 0 if in_order else len(sizes) * group)

    def fits(self, columns: int) -> bool:
        """Whether its fields make sense for a matrix that is so wide."""
        if self.kind == "int8":
            return self == INT8 and columns % self.per_word == 0
        zeros = [None, *range(len(VALUES[self.kind]))] if self.kind.startswith("uint") else [0]
        if not self.group:
            return self.zero in zeros and self.scales == "float32" and not self.ordered
        groups = self.group > 0 and not self.group % GRAIN and not self.ordered % self.group
        wide_enough = (self.ordered or columns) >= columns
        return self.zero in zeros and self.scales in DTYPES and groups and wide_enough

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
        used, order = int(matrix.groups.max()) + 1, {}
        scales, zeros = matrix.scales[:, :used], matrix.zeros[:, :used]
        codes = unpack(matrix.codes, matrix.bits)[:, : len(matrix.groups)]
        if self.ordered:
            columns, real = _sorted_by_group(matrix.groups, self.group)
            codes, order = codes.take(columns, 1, mode="wrap"), {"order": columns.astype(np.int32)}
            codes[:, ~real] = zeros[:, np.flatnonzero(~real) // self.group]
        return {**self.parts(codes, scales, zeros), **order}

    def parts(self, codes: Bytes, scales: NDArray[Any], zeros: NDArray[Any] | int = 0) -> Parts:
        """From a byte for each code, in the stored order of the columns."""
        tensors = self.tensors(*codes.shape).items()
        parts = {name: np.zeros(t.shape, t.dtype) for name, t in tensors if name != "order"}
        parts["scales"][:, : scales.shape[1]] = scales
        if self.zero is None:
            parts["zeros"][:, : scales.shape[1]] = zeros
        words, bits = parts["weight"].view(np.uint16), 16 // self.per_word
        for rows in blocks(*codes.shape, times=4):
            for place in range(self.per_word):
                own = codes[rows, place * words.shape[1] :][:, : words.shape[1]]
                words[rows, : own.shape[1]] |= np.left_shift(own, place * bits, dtype=np.uint16)
        return parts

    def widen(self, parts: Parts, columns: int, rows: slice = slice(None)) -> NDArray[np.float32]:
        """The matrix that was packed."""
        places = np.unique(parts["order"], return_index=True)[1] if self.ordered else slice(columns)
        return self.stored_values(parts, rows)[:, places]

    def stored_values(self, parts: Parts, rows: slice) -> NDArray[np.float32]:
        """With the columns as they are sorted and padded."""
        words, scales = parts["weight"][rows], cast(parts["scales"][rows])
        if self.kind == "int8":
            return int8.unpack(words, scales)
        bits, table, width = 16 // self.per_word, VALUES[self.kind], words.shape[1]
        codes = np.zeros((len(words), scales.shape[1] * self.group or width * self.per_word), "u1")
        for place in range(self.per_word):
            codes[:, place * width : (place + 1) * width] = words >> place * bits
        codes &= len(table) - 1
        integers = self.kind.startswith("uint")
        values = codes.astype(np.float32) if integers else table.take(codes, mode="wrap")
        values = values.reshape(*scales.shape, -1)
        if self.zero != 0:
            values -= self.zero or parts["zeros"][rows, :, None].astype(np.float32)
        values *= scales[:, :, None]
        return values.reshape(len(words), -1)


INT8 = Packing("int8")


def _sorted_by_group(groups: NDArray[np.int32], size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The columns, and which of them are no padding. That repeats an earlier column."""
    counts, places = np.bincount(groups)[:, None], np.arange(size)
    ends = np.cumsum(counts)[:, None]
    ranks = np.minimum(ends - counts + places, ends - 1)
    return np.argsort(groups, kind="stable")[ranks.ravel()], (places < counts).ravel()
