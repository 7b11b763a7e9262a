"""The 8-bit formats of the KV cache (`kv_cache_dtype`), and their rounding in NumPy.

Each head of a token's key or value has its own scale, so no calibration is needed. The scale is the
largest magnitude over the largest code, truncated to BF16. Truncating keeps every dequantized value
within the range of the original ones, so none overflows.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

SCALE_BYTES = 2


class CacheDType(NamedTuple):
    codes: np.dtype[Any]
    max_code: int
    pointer: str  # Triton's type for a pointer to the codes.
    min_capability: int = 0  # The first GPUs that convert these codes.

    def quantize(self, heads: NDArray[np.float32]) -> NDArray[np.uint8]:
        """Return each head as the bytes of its codes, followed by those of its scale."""
        scales = np.abs(heads).max(axis=-1, keepdims=True) * np.float32(1 / self.max_code)
        scale_bits = (scales.view(np.uint32) >> 16).astype(np.uint16)
        codes = np.nan_to_num(heads / _widened(scale_bits)).clip(-self.max_code, self.max_code)
        if self.codes == np.int8:
            codes = np.floor(codes + 0.5)
        return np.concatenate([codes.astype(self.codes).view("u1"), scale_bits.view("u1")], -1)

    def dequantize(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        # Looking the codes up is several times as fast as converting them from FP8.
        by_byte = np.arange(256, dtype=np.uint8).view(self.codes).astype(np.float32)
        heads = by_byte.take(rows[..., :-SCALE_BYTES])
        heads *= _widened(rows[..., -SCALE_BYTES:].view(np.uint16))
        return heads


CACHE_DTYPES = {
    "int8": CacheDType(np.dtype(np.int8), max_code=127, pointer="*i8"),
    "fp8": CacheDType(
        np.dtype(ml_dtypes.float8_e4m3fn), max_code=448, pointer="*fp8e4nv", min_capability=89
    ),
}


def _widened(bf16_bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bf16_bits.astype(np.uint32) << 16).view(np.float32)
