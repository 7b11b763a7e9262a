"""Matrices of 8-bit weights, with a scale for each row.

An int32 holds four weights, one from each quarter of the row. A weight is that int32 shifted left
until its byte is on top, as TensorRT converts this much quicker than an int8. The bytes below it
stay on as a fraction, which the rounding allows for.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.builder import Value

PER_WORD = 4
LARGEST, UNIT = 127, 2**24

Words = TypeVar("Words", Value, NDArray[np.int32])


def quarters(words: Words) -> list[Words]:
    """The four quarters of the rows, before their scale. The multiplications wrap around."""
    return [words * 2**24, words * 2**16, words * 2**8, words]


def pack(matrix: NDArray[np.float32]) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The words of a matrix, and its scales as a column."""
    step = np.abs(matrix).max(axis=1, keepdims=True) / LARGEST
    wanted = matrix / np.where(step > 0, step, 1)
    words = np.empty((len(matrix), matrix.shape[1] // PER_WORD, PER_WORD), np.uint8)
    fraction = np.zeros(words.shape[:2], np.float32)
    for place, quarter in enumerate(np.hsplit(wanted, PER_WORD)):
        words[..., place] = byte = np.rint(quarter - fraction).astype(np.int8).view(np.uint8)
        fraction = (fraction + byte) / 256
    return words.view(np.int32)[..., 0], step / UNIT


def unpack(words: NDArray[np.int32], scales: NDArray[np.float32]) -> NDArray[Any]:
    return np.hstack(quarters(words), dtype=np.float32) * scales
