"""compressed-tensors, which llm-compressor saves.

A matrix is a `weight` of int8 or E4M3, or a `weight_packed`. The latter holds MXFP4 or NVFP4 in
bytes, or integers in 32-bit words, offset by half of their range. Each module may have its own
scheme.
"""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized import nvfp4
from trtgen.models.quantized.arrays import Bytes, as_bytes, cast, unpack
from trtgen.models.quantized.format import Format, Parts, Settings, forbid, refusal, require
from trtgen.models.quantized.packed import UNSIGNED, Packed, bits_of

LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision"),
)
STRATEGIES = None, "tensor", "channel", "group", "block", "tensor_group"


def check(settings: Settings) -> None:
    forbid(settings, "transform_config")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise refusal(f"the sparsity_config {sparsity!r:.80}")
    for scheme in _schemes(settings):
        require(scheme if scheme.get("format") else settings, "format", LAYOUTS)
        require(scheme["weights"], "num_bits", [4, 8])
        require(scheme["weights"], "type", [None, "int", "float"])
        require(scheme["weights"], "strategy", STRATEGIES)


def outline(parts: Parts, settings: Settings) -> Packed:
    schemes = [scheme["weights"] for scheme in _schemes(settings)]
    sizes = [
        scheme.get("block_structure") or (1, scheme.get("group_size") or -1) for scheme in schemes
    ]
    codes = _stored(parts)
    rows, columns = codes.shape
    scales = parts["weight_scale"]
    zeros = parts.get("weight_zero_point")
    has_float_codes = codes.dtype in (np.uint8, ml_dtypes.float8_e4m3fn)
    if has_float_codes and zeros is not None and zeros.astype(np.float32).any():
        raise ValueError("it has zero points for floating-point codes")
    if nvfp4.is_nvfp4(codes, scales):
        with np.errstate(all="ignore"):  # This format's scale for the tensor divides.
            return nvfp4.outline(codes, scales, 1 / cast(parts["weight_global_scale"]))
    if "weight_global_scale" in parts:
        raise ValueError("it has a global scale, though it is not NVFP4")
    if codes.dtype == ml_dtypes.float8_e4m3fn:
        return Packed.from_tiles("e4m3", codes.shape, scales, 0, sizes)
    if codes.dtype == scales.dtype == np.uint8:
        return Packed.from_tiles("e2m1", (rows, 2 * columns), scales, 0, sizes)
    if codes.dtype == np.int8:
        bits = 8
    elif codes.dtype == np.int32:
        columns = _num_packed_columns(parts, schemes)
        bits = bits_of(codes.shape[1], columns)
    else:
        raise ValueError(f"its weight is {codes.dtype}, though it has a scale")

    zeros = _unsigned_zero_points(zeros, schemes, bits, scales)
    packed = Packed.from_tiles(UNSIGNED[bits], (rows, columns), scales, zeros, sizes)
    order = parts.get("weight_g_idx")  # Without act-order, it is all -1.
    return packed if order is None or order.max() < 0 else replace(packed, groups=order)


def _num_packed_columns(parts: Parts, schemes: list[Settings]) -> int:
    """Fused experts may come without their shape. Then only one scheme's bits may fit them."""
    if "weight_shape" in parts:
        return int(parts["weight_shape"][-1])
    row_bits = 32 * parts["weight_packed"].shape[1]
    num_groups = parts["weight_scale"].shape[-1]
    fitting = set()
    for scheme in schemes:
        columns = row_bits // scheme["num_bits"]
        group_size = scheme.get("group_size") or -1
        if columns == num_groups * (group_size if group_size > 0 else columns):
            fitting.add(columns)
    if len(fitting) != 1:
        raise KeyError("weight_shape")
    return int(fitting.pop())


def _unsigned_zero_points(
    stored: NDArray[Any] | None, schemes: list[Settings], bits: int, scales: NDArray[Any]
) -> NDArray[Any]:
    """Offset the zero points by half of the range, as the codes are."""
    middle = 2 ** (bits - 1)
    if stored is None:
        if not any(scheme.get("symmetric", True) for scheme in schemes):
            raise KeyError("weight_zero_point")
        return np.array(middle)
    if stored.dtype == np.int32:  # These are offset already, and packed down the rows.
        return unpack(stored.T, bits).T[: len(scales)]
    return np.asarray(stored.astype(np.int16) + middle)


def codes(parts: Parts) -> Bytes:
    stored = _stored(parts)
    if stored.dtype == np.int8:
        stored = stored ^ -128  # Flipping the sign bit adds 128.
    return as_bytes(stored)


def declares_8_bit_activations(settings: Settings) -> bool:
    """Tell whether all schemes with 8-bit weights have 8-bit activations too."""
    schemes = [scheme for scheme in _schemes(settings) if scheme["weights"]["num_bits"] == 8]
    activations = [scheme.get("input_activations") or {} for scheme in schemes]
    return bool(schemes) and all(each.get("num_bits") == 8 for each in activations)


def _stored(parts: Parts) -> NDArray[Any]:
    return parts["weight_packed" if "weight_packed" in parts else "weight"]


def _schemes(settings: Settings) -> list[Settings]:
    """List the schemes that quantize weights."""
    schemes = (settings.get("config_groups") or {}).values()
    return [scheme for scheme in schemes if scheme.get("weights")]


FORMAT = Format(
    check=check,
    marks=("weight_packed", "weight_scale"),
    outline=outline,
    codes=codes,
    declares_8_bit_activations=declares_8_bit_activations,
)
