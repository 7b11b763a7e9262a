"""The memory layout of a quantized matrix, which our matmul kernel reads.

Each weight is stored as a code of 4 or 8 bits, and codes are packed into 16-bit words. A row is cut
into as many equal slices as a word has codes, and word `i` holds code `i` of every slice. So one
shift turns a tile of words into a tile of neighbouring columns. The kind "int8" has 32-bit words,
and int8.py describes it. nvfp4.py describes the bits of the kind "nvfp4".
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.graph import int8, nvfp4
from trtgen.graph.builder import DTYPES, DType
from trtgen.models.quantized.arrays import Bytes, blocks, cast, unpack
from trtgen.models.quantized.packed import VALUES, Kind, Packed

COLUMN_ALIGNMENT = 32  # The length of a group and of a slice is a multiple of this.
CODES_PER_WORD = {"int8": int8.PER_WORD, "uint4": 4, "e2m1": 4, "nvfp4": 4, "uint8": 2, "e4m3": 2}
SHARED_BY_ROWS = "order", "input_scales"  # The tensors that have no entry for each row.

Tensors = Mapping[str, NDArray[Any]]  # One matrix's tensors, as `Packing.tensors` lists them.


class Stored(NamedTuple):
    """The dtype and shape of a tensor in memory."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Packing:
    """The quantization format of one matrix: weight = (value of the code - zero point) * scale.

    The matrix is stored as the tensors "weight" and "scales", and if it needs them "zeros",
    "order", "tensor_scales" and "input_scales". Manifests store these fields by name.
    """

    kind: Kind | Literal["int8", "nvfp4"]  # The type of the codes.
    group: int = 0  # The number of columns that share a scale. 0 means one scale for each row.
    scales: str = "float32"  # The dtype of the scales.
    zero: int | None = 0  # The zero point. None means that "zeros" has one for each group.
    # Groups may be scattered (GPTQ's act-order) or have odd sizes. The columns are then stored
    # sorted by group, with each group padded. This is the number of those stored columns, and the
    # tensor "order" has the input feature of each. It is 0 if the columns keep their order.
    ordered: int = 0
    # W8A8: large steps round the matmul's input to the type of the codes. See w8a8.py.
    quantizes_activations: bool = False
    # The tensor "input_scales" has a factor for each column, which is applied to the input.
    scales_input: bool = False

    @classmethod
    def for_matrix(cls, matrix: Packed) -> "Packing":
        """Choose the smallest packing that keeps every value of a checkpoint's matrix exactly."""
        return replace(cls._for_codes(matrix), scales_input=matrix.input_scales is not None)

    @classmethod
    def _for_codes(cls, matrix: Packed) -> "Packing":
        if matrix.tensor_scales is not None:
            return NVFP4
        lowest_zero = int(matrix.zeros.min())
        zero = lowest_zero if lowest_zero == matrix.zeros.max() else None
        group_sizes = np.bincount(matrix.groups)
        if len(group_sizes) == 1:
            return cls(matrix.kind, zero=zero)
        group = round_up(int(group_sizes.max()), COLUMN_ALIGNMENT)
        in_order = (matrix.groups == np.arange(len(matrix.groups)) // group).all()
        return cls(
            kind=matrix.kind,
            group=group,
            scales=_smallest_exact_dtype(matrix.scales),
            zero=zero,
            ordered=0 if in_order else len(group_sizes) * group,
        )

    def is_valid_for(self, num_columns: int) -> bool:
        """Check fields that were read from a manifest, for a matrix of this width."""
        if self.quantizes_activations and not self.supports_w8a8:
            return False
        if self.kind == "int8":
            return self == INT8 and num_columns % self.codes_per_word == 0
        if self.kind == "nvfp4":
            return replace(self, scales_input=False) == NVFP4
        valid_zeros = [None, *range(len(VALUES[self.kind]))] if self._has_zero_point else [0]
        if self.zero not in valid_zeros:
            return False
        if not self.group:
            return self.scales == "float32" and not self.ordered
        return (
            self.scales in DTYPES
            and self.group > 0
            and self.group % COLUMN_ALIGNMENT == 0
            and self.ordered % self.group == 0
            and (not self.ordered or self.ordered >= num_columns)
        )

    @property
    def supports_w8a8(self) -> bool:
        """The W8A8 kernel takes FP8 by row or in blocks of 128, and symmetric int8 by row."""
        if self.kind == "uint8":
            return self.zero == 128 and not self.group
        return self.kind == "e4m3" and self.group in (0, 128) and not self.ordered

    @property
    def codes_per_word(self) -> int:
        return CODES_PER_WORD[self.kind]

    @property
    def _has_zero_point(self) -> bool:
        return self.kind.startswith("uint")

    def words_per_row(self, num_columns: int) -> int:
        if self.kind == "int8":
            return num_columns // self.codes_per_word
        padded = round_up(self.ordered or num_columns, self.codes_per_word * COLUMN_ALIGNMENT)
        return padded // self.codes_per_word

    def groups_per_row(self, num_columns: int) -> int:
        """Count the entries in a row of the tensor "scales". NVFP4 has four scales in each."""
        if not self.group:
            return 1
        if self.kind == "nvfp4":
            return self.words_per_row(num_columns) // self.group
        return math.ceil(self.words_per_row(num_columns) * self.codes_per_word / self.group)

    def tensors(self, num_rows: int, num_columns: int) -> dict[str, Stored]:
        """List the tensors that store a matrix of this shape."""
        word = np.dtype("int32" if self.kind == "int8" else "int16")
        scales_shape = num_rows, self.groups_per_row(num_columns)
        tensors = {"weight": Stored(word, (num_rows, self.words_per_row(num_columns)))}
        if self.kind == "nvfp4":
            tensors["scales"] = Stored(np.dtype(np.int32), scales_shape)
            tensors["tensor_scales"] = Stored(np.dtype(np.float32), (num_rows, 1))
        else:
            tensors["scales"] = Stored(DTYPES[self.scales], scales_shape)
        if self.zero is None:
            tensors["zeros"] = Stored(np.dtype(np.uint8), scales_shape)
        if self.ordered:
            tensors["order"] = Stored(np.dtype(np.int32), (self.ordered,))
        if self.scales_input:
            tensors["input_scales"] = Stored(np.dtype(np.float32), (1, num_columns))
        return tensors

    def pack(self, matrix: Packed) -> Tensors:
        """Convert a checkpoint's quantized matrix, or some of its rows, to this layout."""
        tensors = self._pack_rows(matrix)
        if matrix.input_scales is None:
            return tensors
        return {**tensors, "input_scales": matrix.input_scales}

    def _pack_rows(self, matrix: Packed) -> Tensors:
        num_groups = int(matrix.groups.max()) + 1
        scales = matrix.scales[:, :num_groups]
        zeros = matrix.zeros[:, :num_groups]
        codes = unpack(matrix.codes, matrix.bits)[:, : len(matrix.groups)]
        if matrix.tensor_scales is not None:
            words, scale_words = nvfp4.pack(codes, scales, self.words_per_row(codes.shape[1]))
            return {"weight": words, "scales": scale_words, "tensor_scales": matrix.tensor_scales}
        if not self.ordered:
            return self.pack_codes(codes, scales, zeros)
        order, is_padding = _columns_sorted_by_group(matrix.groups, self.group)
        codes = codes.take(order, 1, mode="wrap")
        codes[:, is_padding] = zeros[:, np.flatnonzero(is_padding) // self.group]
        return {**self.pack_codes(codes, scales, zeros), "order": order.astype(np.int32)}

    def pack_codes(
        self, codes: Bytes, scales: NDArray[Any], zeros: NDArray[Any] | int = 0
    ) -> Tensors:
        """Pack codes that have one byte each, and whose columns are already in the stored order."""
        tensors = {
            part: np.zeros(layout.shape, layout.dtype)
            for part, layout in self.tensors(*codes.shape).items()
            if part not in SHARED_BY_ROWS
        }
        num_groups = scales.shape[1]
        tensors["scales"][:, :num_groups] = scales
        if self.zero is None:
            tensors["zeros"][:, :num_groups] = zeros
        words = tensors["weight"].view(np.uint16)
        num_words = words.shape[1]
        bits = 16 // self.codes_per_word
        for rows in blocks(*codes.shape, times=4):
            for index in range(self.codes_per_word):
                row_slice = codes[rows, index * num_words : (index + 1) * num_words]
                shifted = np.left_shift(row_slice, index * bits, dtype=np.uint16)
                words[rows, : shifted.shape[1]] |= shifted
        return tensors

    def dequantize(
        self, tensors: Tensors, num_columns: int, rows: slice = slice(None)
    ) -> NDArray[np.float32]:
        """Return rows of the matrix in FP32, with the columns in their original order."""
        stored = self.dequantize_as_stored(tensors, rows)
        if self.ordered:
            _, first_positions = np.unique(tensors["order"], return_index=True)
            values = stored[:, first_positions]
        else:
            values = stored[:, :num_columns]
        return values * tensors["input_scales"] if self.scales_input else values

    def dequantize_as_stored(self, tensors: Tensors, rows: slice) -> NDArray[np.float32]:
        """Return rows in FP32, sorted and padded as stored, and without their input scales."""
        words = tensors["weight"][rows]
        if self.kind == "nvfp4":
            return nvfp4.unpack(words, tensors["scales"][rows], tensors["tensor_scales"][rows])
        scales = cast(tensors["scales"][rows])
        if self.kind == "int8":
            return int8.unpack(words, scales)

        num_rows, num_words = words.shape
        num_columns = scales.shape[1] * self.group or num_words * self.codes_per_word
        bits = 16 // self.codes_per_word
        codes = np.zeros((num_rows, num_columns), np.uint8)
        for index in range(self.codes_per_word):
            codes[:, index * num_words : (index + 1) * num_words] = words >> index * bits
        codes &= 2**bits - 1

        if self._has_zero_point:
            values = codes.astype(np.float32)
        else:
            values = VALUES[self.kind].take(codes, mode="wrap")
        values = values.reshape(*scales.shape, -1)
        if self.zero is None:
            values -= tensors["zeros"][rows, :, None].astype(np.float32)
        elif self.zero:
            values -= self.zero
        values *= scales[:, :, None]
        return values.reshape(num_rows, -1)


INT8 = Packing("int8")
NVFP4 = Packing("nvfp4", group=nvfp4.GROUP, scales="float8_e4m3fn")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _smallest_exact_dtype(scales: NDArray[np.float32]) -> str:
    if not (scales.view(np.uint32) << 16).any():  # BF16 is the upper half of an FP32.
        return "bfloat16"
    if (cast(cast(scales, np.float16)) == scales).all():
        return "float16"
    return "float32"


def _columns_sorted_by_group(
    groups: NDArray[np.int32], group_size: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Sort the columns by group, and pad each group to `group_size` by repeating its last column.

    Return the original index of each stored column, and a mask of the padding.
    """
    counts = np.bincount(groups)[:, None]
    ends = np.cumsum(counts)[:, None]
    offsets = np.arange(group_size)
    ranks = np.minimum(ends - counts + offsets, ends - 1)
    return np.argsort(groups, kind="stable")[ranks.ravel()], (offsets >= counts).ravel()
