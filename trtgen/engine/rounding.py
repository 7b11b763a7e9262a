"""The rounding that `quantize` asks for. It needs no data, and each row is on its own."""

import numpy as np

from trtgen.graph import int8
from trtgen.graph.packing import COLUMN_ALIGNMENT, INT8, Packing, Tensors
from trtgen.models.quantized.arrays import Bytes, Floats

FORMATS = "int4", "int8", "fp8"
GROUPS = 128, 64
RANGES = 1.0, 0.94, 0.88  # the shares of a group's range that its 16 values may span
LARGEST_FP8 = 448


def packing_for(quantize: str, columns: int, dtype: str) -> Packing:
    if quantize != "int4":
        return INT8 if quantize == "int8" else Packing("e4m3")
    group = next((size for size in GROUPS if columns % size == 0), COLUMN_ALIGNMENT)
    return Packing("uint4", group, "float16" if dtype == "float16" else "bfloat16", zero=None)


@np.errstate(all="ignore")
def rounded(rows: Floats, packing: Packing) -> Tensors:
    """The parts for some rows of a matrix, in a packing from `packing_for`."""
    if packing == INT8:
        return dict(zip(("weight", "scales"), int8.pack(rows), strict=True))
    if packing.kind == "e4m3":
        return packing.pack_codes(*_fp8(rows))
    return packing.pack_codes(*_int4(rows, packing.group))


def _fp8(rows: Floats) -> tuple[Bytes, Floats]:
    """Once its exponent has E4M3's bias, an FP32 holds the code in its upper bits."""
    scales = np.abs(rows).max(axis=1, keepdims=True) / LARGEST_FP8
    values = rows / np.where(scales > 0, scales, 1)
    values *= 2.0**-120
    bits = values.view(np.uint32)
    bits += 1 << 19
    bits >>= 20
    codes = bits.astype(np.uint16)
    return (codes | codes >> 4 & 128).astype(np.uint8), scales


def _int4(rows: Floats, group: int) -> tuple[Bytes, Floats, Floats]:
    """Each group takes the range with the least error: a narrower one clips, in finer steps.

    Clipping shrinks the weights, and that error adds up over a row. So the scale then grows by as
    much. Without this, real models come out no closer than with the whole range.
    """
    count, columns = rows.shape
    if spare := -columns % group:
        rows = np.pad(rows, [(0, 0), (0, spare)])
    groups = np.ascontiguousarray(rows.reshape(-1, group).T)  # so NumPy's loops are long
    low, high = groups.min(axis=0, initial=0), groups.max(axis=0, initial=0)
    steps, codes = np.empty_like(groups), np.empty_like(groups)

    def round_to(scales: Floats, zeros: Floats) -> None:
        np.multiply(groups, 1 / np.where(scales > 1e-30, scales, 1), out=steps)
        np.rint(steps, out=codes)
        np.minimum(np.maximum(codes, -zeros, out=codes), 15 - zeros, out=codes)

    tried = []
    for share in RANGES:
        scales = (high - low) * (share / 15)
        zeros = np.rint(7.5 - np.nan_to_num((high + low) / (2 * scales))).clip(0, 15)
        round_to(scales, zeros)
        steps -= codes
        tried.append((_dot(steps, steps) * scales**2, scales, zeros))
    errors, *options = np.stack(tried, axis=1)
    scales, zeros = (np.choose(errors.argmin(axis=0), option) for option in options)
    round_to(scales, zeros)
    kept = _dot(steps, codes)
    scales *= np.where(kept > 0, _dot(steps, steps) / kept, 1)
    codes += zeros
    by_row = codes.astype(np.uint8).T.reshape(count, -1)
    return by_row, scales.reshape(count, -1), zeros.reshape(count, -1)


def _dot(first: Floats, second: Floats) -> Floats:
    """For each group."""
    return np.asarray(np.einsum("kg,kg->g", first, second))
