"""The one form of a quantized matrix, whichever format it came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized.arrays import Bytes, blocks, cast, unpack

Kind = Literal["uint4", "uint8", "e2m1", "e4m3"]

UNSIGNED: dict[int, Kind] = {4: "uint4", 8: "uint8"}
# What each code stands for.
VALUES: dict[Kind, NDArray[np.float32]] = {
    "uint4": np.arange(16, dtype=np.float32),
    "uint8": np.arange(256, dtype=np.float32),
    "e2m1": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "e4m3": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32),
}


@dataclass(frozen=True)
class Packed:
    """A weight is (its code's value - zero point) * scale, by its row and its column's group.

    An outline has rows of no bytes for its codes. That is enough to choose a layout.
    """

    kind: Kind
    codes: Bytes  # [rows, bytes]; of two 4-bit codes, the earlier column has the low bits
    scales: NDArray[np.float32]  # [rows, groups]
    zeros: Bytes  # [rows, groups]
    groups: NDArray[np.int32]  # [columns]; not in order if the quantizer sorted by activation

    def __post_init__(self) -> None:
        rows, groups = self.scales.shape
        spare = self.codes.shape[1] * 8 - len(self.groups) * self.bits  # rows end at whole words
        fits = 0 <= spare < 32 or not self.codes.size
        if len(self.codes) != rows or not fits or self.zeros.shape != (rows, groups):
            raise ValueError("its codes, scales and zero points differ in size")
        if not 0 <= self.groups.min() <= self.groups.max() < groups:
            raise ValueError("a column belongs to a group that has no scale")

    @classmethod
    def outline(cls, kind: Kind, scales: NDArray[Any], zeros: Bytes, groups: NDArray[Any]) -> Self:
        nothing = np.empty((len(scales), 0), np.uint8)
        return cls(kind, nothing, cast(scales), zeros, groups.astype(np.int32))

    @classmethod
    def from_tiles(
        cls,
        kind: Kind,
        size: tuple[int, ...],
        scales: NDArray[Any],
        zeros: NDArray[Any] | int,
        sizes: Iterable[tuple[int, int]],
    ) -> Self:
        """An outline with a scale for the tensor, each row, or each tile of one of `sizes`."""
        if scales.dtype == np.uint8:  # exponents
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        zeros = np.asarray(zeros).astype(np.uint8)
        zeros = zeros.reshape(scales.shape) if zeros.ndim else np.full(scales.shape, zeros)
        rows = runs(size[0], scales.shape[0], [height for height, _ in sizes])
        groups = runs(size[1], scales.shape[1], [width for _, width in sizes])
        return cls.outline(kind, cast(scales)[rows], zeros[rows], groups)

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self | None:
        """The rows of one after another, if they agree in their kind and their groups."""
        first, *others = parts
        forms = {(p.kind, p.codes.shape[1], p.scales.shape[1], p.groups.tobytes()) for p in parts}
        if len(forms) > 1 or not others:
            return None if others else first
        arrays = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        codes, scales, zeros = map(np.concatenate, arrays)
        return cls(first.kind, codes, scales, zeros, first.groups)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        codes, scales, zeros = self.codes[rows], self.scales[rows], self.zeros[rows]
        return replace(self, codes=codes, scales=scales, zeros=zeros)

    @property
    def bits(self) -> int:
        return 4 if len(VALUES[self.kind]) == 16 else 8

    def widen(self) -> NDArray[np.float32]:
        weights = np.empty((len(self.codes), columns := len(self.groups)), np.float32)
        for rows in blocks(*weights.shape):
            block = weights[rows]
            block[:] = VALUES[self.kind].take(unpack(self.codes[rows], self.bits)[:, :columns])
            block -= self.zeros[rows].take(self.groups, axis=1)
            block *= self.scales[rows].take(self.groups, axis=1)
        return weights


def runs(length: int, count: int, sizes: Iterable[int]) -> NDArray[np.int32]:
    """For each of `length` places, which of `count` runs it is in. The last may be short."""
    fitting = {size for size in sizes if size > 0 and -(-length // size) == count}
    if count in (1, length):
        fitting = {length // count}
    if len(fitting) != 1:
        raise ValueError(f"the config has no single size that makes {count} groups of {length}")
    return np.arange(length, dtype=np.int32) // fitting.pop()


def bits_of(words: int, count: int) -> int:
    """The width of `count` codes in so many 32-bit words. Each module may have its own."""
    if (bits := 32 * words // count) not in UNSIGNED:
        raise ValueError(f"its codes have {bits} bits, and trtgen reads 4 and 8")
    return bits
