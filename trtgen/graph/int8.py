"""The format of `quantize="int8"`: 8-bit weights with a scale for each row.

An int32 word holds four weights, one from each quarter of the row. To read a weight, shift the word
left until the weight's byte is the top one, and convert the whole int32 to a float. TensorRT does
that much faster than it converts an int8. The lower bytes are not masked off, so they add a
fraction of one step to the weight. `pack` allows for that fraction when it rounds.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.builder import Value

PER_WORD = 4
MAX_CODE = 127
TOP_BYTE = 2**24  # The value of 1 in a word's top byte.

Words = TypeVar("Words", Value, NDArray[np.int32])


def quarters(words: Words) -> list[Words]:
    """Return the four quarters of the rows, unscaled. The multiplications are left shifts."""
    return [words * 2**24, words * 2**16, words * 2**8, words]


def pack(matrix: NDArray[np.float32]) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Quantize a matrix. Return its words, and its scales as a column."""
    step = np.abs(matrix).max(axis=1, keepdims=True) / MAX_CODE
    exact_codes = matrix / np.where(step > 0, step, 1)
    codes = np.empty((len(matrix), matrix.shape[1] // PER_WORD, PER_WORD), np.uint8)
    fraction = np.zeros(codes.shape[:2], np.float32)  # What the lower bytes add to the next one.
    for index, quarter in enumerate(np.hsplit(exact_codes, PER_WORD)):
        byte = np.rint(quarter - fraction).astype(np.int8).view(np.uint8)
        codes[..., index] = byte
        fraction = (fraction + byte) / 256
    return codes.view(np.int32)[..., 0], step / TOP_BYTE


def unpack(words: NDArray[np.int32], scales: NDArray[np.float32]) -> NDArray[Any]:
    """Dequantize a matrix to FP32."""
    return np.hstack(quarters(words), dtype=np.float32) * scales
