"""The bit layout of NVFP4 matrices, whose weights are `code * group scale * tensor scale`.

A code is an E2M1 float, and 16 neighbouring columns share an E4M3 scale. A checkpoint has one more
scale for each tensor. We keep that in FP32 for each row, as one matrix may hold several tensors.

As in packing.py, a row is cut into four slices, and each 16-bit word has one code of every slice.
Each 32-bit word of the scales likewise has one byte for every slice. The bits are placed so that
the kernel needs few instructions to make FP16 numbers of them. No value is rounded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized.arrays import Bytes, Floats, cast
from trtgen.models.quantized.nvfp4 import GROUP as GROUP
from trtgen.models.quantized.packed import VALUES

NUM_SLICES = 4
# For each slice, the bit of the word that has the code's sign, and the lowest of its other three
# bits. In the first two slices they lie as far apart as in an FP16, so one mask extracts a code.
SIGN_BITS = (15, 12, 14, 13)
MAGNITUDE_BITS = (9, 6, 3, 0)
# Times this factor, every E4M3 scale is zero or a normal FP16 whose sign and lowest bits are zero.
# A scale is stored as the eight bits between them.
SCALE_FACTOR = 2**7
SCALE_LOWEST_BIT = 7

_CODES = np.arange(16, dtype=np.uint16)
# For each slice, what each code contributes to a word.
_WORD_OF_CODE = [
    (_CODES >> 3) << sign | (_CODES & 7) << magnitude
    for sign, magnitude in zip(SIGN_BITS, MAGNITUDE_BITS, strict=True)
]


def pack(codes: Bytes, scales: Floats, num_words: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the words of the codes and of the group scales, padded with zeros."""
    slices = _slices(codes, num_words)
    words = np.zeros((len(codes), num_words), np.uint16)
    for index, table in enumerate(_WORD_OF_CODE):
        words |= table.take(slices[:, index], mode="wrap")
    # An FP16 has the low five bits of an FP32's exponent if the biases of the two are made equal.
    rebiased = (scales * np.float32(SCALE_FACTOR * 2.0**-112)).view(np.uint32)
    scale_bytes = _slices((rebiased >> 20).astype(np.uint8), num_words // GROUP)
    scale_words = np.ascontiguousarray(scale_bytes.mT).view(np.int32)
    return words.view(np.int16), scale_words[:, :, 0]


def unpack(words: NDArray[Any], scale_words: NDArray[Any], tensor_scales: Floats) -> Floats:
    """Dequantize rows to FP32, with their padding."""
    num_rows = len(words)
    codes = np.empty((num_rows, NUM_SLICES, words.shape[1]), np.uint8)
    for index, (sign, magnitude) in enumerate(zip(SIGN_BITS, MAGNITUDE_BITS, strict=True)):
        codes[:, index] = words >> sign - 3 & 8 | words >> magnitude & 7
    scale_bytes = scale_words.view(np.uint8).reshape(num_rows, -1, NUM_SLICES).mT
    halves = (scale_bytes.astype(np.uint16) << SCALE_LOWEST_BIT).view(np.float16)
    scales = cast(halves).reshape(num_rows, -1) / SCALE_FACTOR * tensor_scales
    values = VALUES["e2m1"].take(codes, mode="wrap").reshape(num_rows, -1, GROUP)
    values *= scales[:, :, None]
    return values.reshape(num_rows, -1)


def _slices(matrix: Bytes, length: int) -> Bytes:
    """Pad each row and cut it into slices. The shape is [rows, slices, length]."""
    padded = np.pad(matrix, [(0, 0), (0, NUM_SLICES * length - matrix.shape[1])])
    return padded.reshape(len(matrix), NUM_SLICES, length)
