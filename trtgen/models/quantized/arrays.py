"""Fast operations on large arrays of codes and of small floats."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# Work on this many weights at a time: they stay in the CPU's cache, and the GIL is seldom taken.
BLOCK = 2**18


def blocks(rows: int, columns: int, *, times: int = 1) -> Iterator[slice]:
    """Cut a matrix into slices of rows, each with about `times * BLOCK` weights."""
    step = max(1, times * BLOCK // columns)
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


@np.errstate(all="ignore")
def cast(values: NDArray[Any], dtype: Any = np.float32) -> NDArray[Any]:
    """Convert to a contiguous array. For small floats, this is several times faster than NumPy."""
    if values.dtype == dtype or values.itemsize > 2:
        return np.ascontiguousarray(values, dtype)
    bits = values.view(f"u{values.itemsize}")
    if values.dtype == ml_dtypes.bfloat16 and np.dtype(dtype) == np.float32:
        fp32_bits = bits.astype(np.uint32, order="C")
        fp32_bits <<= 16
        return fp32_bits.view(np.float32)
    return _conversion_table(values.dtype, np.dtype(dtype)).take(bits, mode="wrap")


@cache
def _conversion_table(source: np.dtype[Any], target: np.dtype[Any]) -> NDArray[Any]:
    all_values = np.arange(256**source.itemsize, dtype=f"u{source.itemsize}").view(source)
    return all_values.astype(np.float32).astype(target)


def as_bytes(words: NDArray[Any]) -> Bytes:
    """View each row as bytes, the lowest first."""
    return np.ascontiguousarray(words).view(np.uint8)


def unpack(words: NDArray[Any], bits: int) -> Bytes:
    """Give each code of 4 or 8 bits a byte of its own. The lowest bits of a word come first."""
    if bits == 8:
        return as_bytes(words)
    pairs = as_bytes(words).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """Copy the transpose in strips, as a whole column would not stay in the cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for first in range(0, len(matrix), 32):
        result[:, first : first + 32] = matrix[first : first + 32].T
    return result
