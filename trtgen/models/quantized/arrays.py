"""Quick operations on large arrays of codes and of small floats."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

BLOCK = 2**18  # weights at a time: they stay in the cache, and the GIL is seldom taken


def blocks(rows: int, columns: int, *, times: int = 1) -> Iterator[slice]:
    """Runs of rows with about `times` blocks of weights."""
    step = max(1, times * BLOCK // columns)
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


@np.errstate(all="ignore")
def cast(values: NDArray[Any], dtype: Any = np.float32) -> NDArray[Any]:
    """As a contiguous array. NumPy converts small floats several times slower."""
    if values.dtype == dtype or values.itemsize > 2:
        return np.ascontiguousarray(values, dtype)
    bits = values.view(f"u{values.itemsize}")
    if values.dtype == ml_dtypes.bfloat16 and np.dtype(dtype) == np.float32:
        wide = bits.astype(np.uint32, order="C")
        wide <<= 16
        return wide.view(np.float32)
    return _table(values.dtype, np.dtype(dtype)).take(bits, mode="wrap")


@cache
def _table(source: np.dtype[Any], target: np.dtype[Any]) -> NDArray[Any]:
    every = np.arange(256**source.itemsize, dtype=f"u{source.itemsize}").view(source)
    return every.astype(np.float32).astype(target)


def as_bytes(words: NDArray[Any]) -> Bytes:
    """The bytes of each row, lowest first."""
    return np.ascontiguousarray(words).view(np.uint8)


def unpack(words: NDArray[Any], bits: int) -> Bytes:
    """The fields of each row, lowest first."""
    if bits == 8:
        return as_bytes(words)
    pairs = as_bytes(words).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy, made in strips, as a whole column would not stay in the cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for first in range(0, len(matrix), 32):
        result[:, first : first + 32] = matrix[first : first + 32].T
    return result
