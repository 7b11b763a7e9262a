"""NVFP4, which ModelOpt and compressed-tensors store alike, under different names.

A byte holds the E2M1 codes of two neighbouring columns. Each group of 16 columns has an E4M3 scale,
and the tensor has a further scale in FP32.
"""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized.arrays import Floats
from trtgen.models.quantized.packed import Packed

GROUP = 16


def is_nvfp4(codes: NDArray[Any], scales: NDArray[Any]) -> bool:
    return bool(codes.dtype == np.uint8 and scales.dtype == ml_dtypes.float8_e4m3fn)


def outline(codes: NDArray[Any], scales: NDArray[Any], tensor_scales: Floats) -> Packed:
    """`tensor_scales` has one number, or two if the rows are a gate and then an up projection."""
    num_rows, num_bytes = codes.shape
    if scales.shape != (num_rows, 2 * num_bytes / GROUP):
        raise ValueError(f"it does not have one scale for every {GROUP} columns")
    if tensor_scales.size not in (1, 2) or not np.isfinite(tensor_scales).all():
        raise ValueError("the scale of the whole tensor is not one finite number")
    packed = Packed.from_tiles("e2m1", (num_rows, 2 * num_bytes), scales, 0, [(1, GROUP)])
    if (packed.scales < 0).any():
        raise ValueError("a group has a negative scale")
    of_rows = np.repeat(tensor_scales, num_rows // tensor_scales.size)
    return replace(packed, tensor_scales=of_rows.reshape(num_rows, 1))
