"""`Packed`, the common representation that every quantization format is read into."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized.arrays import Bytes, Floats, blocks, cast, unpack

Kind = Literal["uint4", "uint8", "e2m1", "e4m3"]

UNSIGNED: dict[int, Kind] = {4: "uint4", 8: "uint8"}
# The value of each code, for each kind of code.
VALUES: dict[Kind, NDArray[np.float32]] = {
    "uint4": np.arange(16, dtype=np.float32),
    "uint8": np.arange(256, dtype=np.float32),
    "e2m1": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "e4m3": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32),
}


@dataclass(frozen=True)
class Packed:
    """A quantized matrix: weight = (value of the code - zero point) * scale.

    A weight's row and its column's group select the scale and the zero point. An outline is a
    `Packed` whose `codes` have no columns. It is cheap to read, and enough to choose a packing.
    """

    kind: Kind
    codes: Bytes  # [rows, bytes]; of two 4-bit codes, the earlier column has the low bits
    scales: NDArray[np.float32]  # [rows, groups]
    zeros: Bytes  # [rows, groups]
    groups: NDArray[np.int32]  # [columns]: each column's group, which act-order scatters
    # [rows, 1]: NVFP4's second factor for each scale. It is one number for each stored tensor.
    tensor_scales: Floats | None = None
    # [1, columns]: a further factor for each column, which AWQ leaves if no norm can take it.
    input_scales: Floats | None = None

    def __post_init__(self) -> None:
        rows, groups = self.scales.shape
        # A row may be padded to a whole 32-bit word.
        spare_bits = self.codes.shape[1] * 8 - len(self.groups) * self.bits
        fits = 0 <= spare_bits < 32 or not self.codes.size
        if len(self.codes) != rows or not fits or self.zeros.shape != (rows, groups):
            raise ValueError("its codes, scales and zero points differ in size")
        if not 0 <= self.groups.min() <= self.groups.max() < groups:
            raise ValueError("a column belongs to a group that has no scale")
        if self.input_scales is not None and self.input_scales.size != len(self.groups):
            raise ValueError("it does not have one input scale for each column")

    @classmethod
    def outline(cls, kind: Kind, scales: NDArray[Any], zeros: Bytes, groups: NDArray[Any]) -> Self:
        no_codes = np.empty((len(scales), 0), np.uint8)
        return cls(kind, no_codes, cast(scales), zeros, groups.astype(np.int32))

    @classmethod
    def from_tiles(
        cls,
        kind: Kind,
        shape: tuple[int, ...],
        scales: NDArray[Any],
        zeros: NDArray[Any] | int,
        tile_shapes: Iterable[tuple[int, int]],
    ) -> Self:
        """Make an outline from scales for the tensor, for each row, or for each tile.

        `tile_shapes` has the tiles that the config allows, and the shape of `scales` picks one.
        """
        if scales.dtype == np.uint8:  # MXFP4 stores only exponents
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        zeros = np.asarray(zeros).astype(np.uint8)
        zeros = zeros.reshape(scales.shape) if zeros.ndim else np.full(scales.shape, zeros)
        rows = group_indices(shape[0], scales.shape[0], [height for height, _ in tile_shapes])
        groups = group_indices(shape[1], scales.shape[1], [width for _, width in tile_shapes])
        return cls.outline(kind, cast(scales)[rows], zeros[rows], groups)

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self | None:
        """Stack matrices by rows. Return None if they differ in their kind or their columns."""
        first, *others = parts
        if not others:
            return first
        layouts = {(part.kind, part.codes.shape[1], part.scales.shape[1]) for part in parts}
        tensor_scales = [part.tensor_scales for part in parts if part.tensor_scales is not None]
        if len(layouts) > 1 or len(tensor_scales) not in (0, len(parts)):
            return None
        if not all(map(first.has_same_columns, others)):
            return None
        arrays = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        codes, scales, zeros = map(np.concatenate, arrays)
        stack = replace(first, codes=codes, scales=scales, zeros=zeros)
        return replace(stack, tensor_scales=np.vstack(tensor_scales)) if tensor_scales else stack

    def has_same_columns(self, other: "Packed") -> bool:
        """Tell whether two matrices group and scale their inputs alike."""
        if self.input_scales is None or other.input_scales is None:
            same_scales = self.input_scales is other.input_scales
        else:
            same_scales = np.array_equal(self.input_scales, other.input_scales)
        return same_scales and np.array_equal(self.groups, other.groups)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return replace(
            self,
            codes=self.codes[rows],
            scales=self.scales[rows],
            zeros=self.zeros[rows],
            tensor_scales=None if self.tensor_scales is None else self.tensor_scales[rows],
        )

    @property
    def bits(self) -> int:
        return 4 if len(VALUES[self.kind]) == 16 else 8

    def widen(self) -> NDArray[np.float32]:
        """Dequantize the matrix to FP32."""
        columns = len(self.groups)
        weights = np.empty((len(self.codes), columns), np.float32)
        for rows in blocks(*weights.shape):
            block = weights[rows]
            block[:] = VALUES[self.kind].take(unpack(self.codes[rows], self.bits)[:, :columns])
            block -= self.zeros[rows].take(self.groups, axis=1)
            scales = self.scales[rows]
            if self.tensor_scales is not None:
                scales = scales * self.tensor_scales[rows]
            block *= scales.take(self.groups, axis=1)
            if self.input_scales is not None:
                block *= self.input_scales
        return weights


def group_indices(length: int, count: int, sizes: Iterable[int]) -> NDArray[np.int32]:
    """Return the group of each of `length` indices, for `count` groups of one of the `sizes`.

    The last group may be short.
    """
    fitting = {size for size in sizes if size > 0 and -(-length // size) == count}
    if count in (1, length):
        fitting = {length // count}
    if len(fitting) != 1:
        raise ValueError(f"the config has no single size that makes {count} groups of {length}")
    return np.arange(length, dtype=np.int32) // fitting.pop()


def bits_of(words: int, count: int) -> int:
    """Infer the bits of a code from `count` codes in 32-bit words. Modules may differ in this."""
    bits = 32 * words // count
    if bits not in UNSIGNED:
        raise ValueError(f"its codes have {bits} bits, and trtgen reads 4 and 8")
    return bits
