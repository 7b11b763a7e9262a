"""The quantization behind the setting `quantize`. It rounds row by row, without calibration."""

import numpy as np

from trtgen.graph import int8
from trtgen.graph.packing import COLUMN_ALIGNMENT, INT8, Packing, Tensors
from trtgen.models.quantized.arrays import Bytes, Floats

FORMATS = "int4", "int8", "fp8", "fp8-dynamic"
INT4_GROUP_SIZES = 128, 64  # These are in order of preference.
INT4_MAX_CODE = 15
INT4_CLIP_RATIOS = 1.0, 0.94, 0.88  # The fractions of a group's range that its codes may span.
FP8_MAX = 448
# Symmetric int8 with a scale for each row, in the layout that the W8A8 kernel reads.
INT8_W8A8 = Packing("uint8", zero=128, quantizes_activations=True)


def packing_for(quantize: str, num_columns: int, dtype: str) -> Packing:
    if quantize == "int8":
        return INT8
    if quantize in ("fp8", "fp8-dynamic"):
        return Packing("e4m3", quantizes_activations=quantize == "fp8-dynamic")
    group = next((size for size in INT4_GROUP_SIZES if num_columns % size == 0), COLUMN_ALIGNMENT)
    scales = "float16" if dtype == "float16" else "bfloat16"
    return Packing("uint4", group=group, scales=scales, zero=None)


@np.errstate(all="ignore")
def rounded(rows: Floats, packing: Packing) -> Tensors:
    """Quantize some rows of a matrix to INT8_W8A8, or to a packing from `packing_for`."""
    if packing == INT8:
        words, scales = int8.pack(rows)
        return {"weight": words, "scales": scales}
    if packing == INT8_W8A8:
        return packing.pack_codes(*_round_to_uint8(rows))
    if packing.kind == "e4m3":
        return packing.pack_codes(*_round_to_fp8(rows))
    return packing.pack_codes(*_round_to_int4(rows, packing.group))


def _round_to_uint8(rows: Floats) -> tuple[Bytes, Floats]:
    """Return int8 codes plus 128, and a scale for each row."""
    scales = np.abs(rows).max(axis=1, keepdims=True) / int8.MAX_CODE
    codes = np.rint(rows / np.where(scales > 0, scales, 1)) + 128
    return codes.astype(np.uint8), scales


def _round_to_fp8(rows: Floats) -> tuple[Bytes, Floats]:
    """Return E4M3 codes and a scale for each row."""
    scales = np.abs(rows).max(axis=1, keepdims=True) / FP8_MAX
    values = rows / np.where(scales > 0, scales, 1)
    values *= 2.0**-120  # With E4M3's exponent bias, bits 20 to 26 of the FP32 are the code.
    bits = values.view(np.uint32)
    bits += 1 << 19  # Round to nearest.
    bits >>= 20
    codes = bits.astype(np.uint16)
    signs = (codes >> 4) & 0x80
    return (codes | signs).astype(np.uint8), scales


def _round_to_int4(rows: Floats, group_size: int) -> tuple[Bytes, Floats, Floats]:
    """Return 4-bit codes, and a scale and a zero point for each group.

    Each group takes the clip ratio with the least squared error. Clipping shrinks the weights, and
    that bias adds up over a row, so the scale is then raised to undo it. Without this correction,
    clipping brings real models no closer to the original.
    """
    num_rows, num_columns = rows.shape
    if padding := -num_columns % group_size:
        rows = np.pad(rows, [(0, 0), (0, padding)])
    # Each group becomes a column, which makes NumPy's inner loops long.
    groups = np.ascontiguousarray(rows.reshape(-1, group_size).T)
    low = groups.min(axis=0, initial=0)
    high = groups.max(axis=0, initial=0)
    exact = np.empty_like(groups)  # The weights divided by their scale.
    codes = np.empty_like(groups)  # The rounded and clipped `exact`, still without the zero point.

    def round_with(scales: Floats, zeros: Floats) -> None:
        np.multiply(groups, 1 / np.where(scales > 1e-30, scales, 1), out=exact)
        np.rint(exact, out=codes)
        np.maximum(codes, -zeros, out=codes)
        np.minimum(codes, INT4_MAX_CODE - zeros, out=codes)

    candidates = []
    for ratio in INT4_CLIP_RATIOS:
        scales = (high - low) * (ratio / INT4_MAX_CODE)
        centre = np.nan_to_num((high + low) / (2 * scales))
        zeros = np.rint(INT4_MAX_CODE / 2 - centre).clip(0, INT4_MAX_CODE)
        round_with(scales, zeros)
        exact -= codes
        candidates.append((_dot_per_group(exact, exact) * scales**2, scales, zeros))
    errors, all_scales, all_zeros = np.stack(candidates, axis=1)
    best = errors.argmin(axis=0)
    scales = np.choose(best, all_scales)
    zeros = np.choose(best, all_zeros)

    round_with(scales, zeros)
    overlap = _dot_per_group(exact, codes)
    scales *= np.where(overlap > 0, _dot_per_group(exact, exact) / overlap, 1)
    codes += zeros
    codes_by_row = codes.astype(np.uint8).T.reshape(num_rows, -1)
    return codes_by_row, scales.reshape(num_rows, -1), zeros.reshape(num_rows, -1)


def _dot_per_group(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("kg,kg->g", first, second))
