"""compressed-tensors, which llm-compressor saves.

A matrix is a `weight` of int8 or E4M3, or a `weight_packed`. That holds integers in 32-bit words,
each raised by half of its range, or MXFP4 in bytes. Each module may have its own scheme.
"""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized.arrays import Bytes, as_bytes, unpack
from trtgen.models.quantized.format import Format, Parts, Settings, forbid, refusal, require
from trtgen.models.quantized.packed import UNSIGNED, Packed, bits_of

LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "mixed-precision"),
)


def check(settings: Settings) -> None:
    forbid(settings, "transform_config")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refusal(f"the sparsity_config {sparsity!r:.80}")
    for scheme in _schemes(settings):
        require(scheme if scheme.get("format") else settings, "format", LAYOUTS)
        require(scheme["weights"], "num_bits", [4, 8])
        require(scheme["weights"], "type", [None, "int", "float"])
        require(scheme["weights"], "strategy", [None, "tensor", "channel", "group", "block"])


def outline(parts: Parts, settings: Settings) -> Packed:
    schemes = [scheme["weights"] for scheme in _schemes(settings)]
    sizes = [s.get("block_structure") or (1, s.get("group_size") or -1) for s in schemes]
    rows, columns = (codes := _stored(parts)).shape
    scales, zeros = parts["weight_scale"], parts.get("weight_zero_point")
    if codes.dtype == ml_dtypes.float8_e4m3fn:
        if zeros is not None and zeros.astype(np.float32).any():
            raise ValueError("it has zero points for FP8")
        return Packed.from_tiles("e4m3", codes.shape, scales, 0, sizes)
    if codes.dtype == scales.dtype == np.uint8:
        return Packed.from_tiles("e2m1", (rows, 2 * columns), scales, 0, sizes)
    if codes.dtype == np.int8:
        bits = 8
    elif codes.dtype == np.int32:
        columns = int(parts["weight_shape"][1])
        bits = bits_of(codes.shape[1], columns)
    else:
        raise ValueError(f"its weight is {codes.dtype}, though it has a scale")

    middle = 2 ** (bits - 1)
    if zeros is None:
        if not any(scheme.get("symmetric", True) for scheme in schemes):
            raise KeyError("weight_zero_point")
        zeros = np.array(middle)
    elif zeros.dtype == np.int32:  # packed as the codes are, but down the rows
        zeros = unpack(zeros.T, bits).T[: len(scales)]
    else:
        zeros = zeros.astype(np.int16) + middle
    packed = Packed.from_tiles(UNSIGNED[bits], (rows, columns), scales, zeros, sizes)
    order = parts.get("weight_g_idx")  # it is all -1 unless activations decided the order
    return packed if order is None or order.max() < 0 else replace(packed, groups=order)


def codes(parts: Parts) -> Bytes:
    stored = _stored(parts)
    return as_bytes(stored ^ -128 if stored.dtype == np.int8 else stored)


def _stored(parts: Parts) -> NDArray[Any]:
    return parts["weight_packed" if "weight_packed" in parts else "weight"]


def _schemes(settings: Settings) -> list[Settings]:
    """Those that quantize weights. Activations stay in the engine's dtype."""
    return [s for s in (settings.get("config_groups") or {}).values() if s.get("weights")]


FORMAT = Format(check=check, marks=("weight_packed", "weight_scale"), outline=outline, codes=codes)
