"""The checkpoints of NVIDIA's Model Optimizer (ModelOpt): FP8, NVFP4 and AWQ, also mixed.

The dtypes of a module's `weight` and `weight_scale` tell which of these it is. AWQ has signed 4-bit
codes, and a byte holds those of two neighbouring rows. A module that was calibrated with AWQ may
have a `pre_quant_scale`, which multiplies its input.
"""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized import nvfp4
from trtgen.models.quantized.arrays import Bytes, as_bytes, cast
from trtgen.models.quantized.format import Format, Parts, Settings, require
from trtgen.models.quantized.packed import Packed

FP8 = "fp8", "fp8_per_channel_per_token", "fp8_pb_wo"
NVFP4 = "nvfp4", "w4a16_nvfp4", "nvfp4_awq"
AWQ = "w4a16_awq", "w4a8_awq"
USUAL_GROUP = 128  # for AWQ's groups and for FP8's blocks


def with_method(settings: Settings) -> Settings:
    """Add the `quant_method` that hf_quant_config.json and ModelOpt's early configs lack."""
    inner = settings.get("quantization", settings)
    if isinstance(inner, dict) and inner.keys() & {"quant_algo", "quantized_layers"}:
        return {"quant_method": "modelopt"} | inner
    return settings


def check(settings: Settings) -> None:
    for scheme in _schemes(settings):
        # Without an algorithm, only the KV cache was calibrated.
        require(scheme, "quant_algo", [None, "mixed_precision", *FP8, *NVFP4, *AWQ])


def outline(parts: Parts, settings: Settings) -> Packed:
    stored = parts["weight"]
    scales = parts["weight_scale"]
    sizes = {scheme.get("group_size") or USUAL_GROUP for scheme in _schemes(settings)}
    if nvfp4.is_nvfp4(stored, scales):
        packed = nvfp4.outline(stored, scales, cast(parts["weight_scale_2"]))
    elif scales.itemsize == 1:
        raise ValueError(f"its weight is {stored.dtype}, and its scales are {scales.dtype}")
    elif stored.dtype == ml_dtypes.float8_e4m3fn:
        if scales.ndim == 4:  # The scales of blocks are [rows, 1, columns, 1].
            scales = scales.squeeze((1, 3))
        packed = Packed.from_tiles("e4m3", stored.shape, scales, 0, [(n, n) for n in sizes])
    elif stored.dtype == np.uint8:
        shape = 2 * len(stored), stored.shape[1]
        packed = Packed.from_tiles("uint4", shape, scales, 8, [(1, n) for n in sizes])
    else:
        raise ValueError(f"its weight is {stored.dtype}, though it has a scale")
    if "pre_quant_scale" not in parts:
        return packed
    return replace(packed, input_scales=cast(parts["pre_quant_scale"]).reshape(1, -1))


def codes(parts: Parts) -> Bytes:
    stored = parts["weight"]
    if stored.dtype == np.uint8 and not nvfp4.is_nvfp4(stored, parts["weight_scale"]):
        return _pair_columns(stored ^ 0x88)  # Flipping a code's sign bit adds 8.
    return as_bytes(stored)


def has_transposed_experts(parts: Parts) -> bool:
    """In gpt-oss, NVFP4's codes and groups run down the columns of each expert."""
    stored = parts["weight"]
    scales = parts["weight_scale"]
    return nvfp4.is_nvfp4(stored, scales) and stored.shape[-1] == scales.shape[-1]


def declares_8_bit_activations(settings: Settings) -> bool:
    algorithms = {str(scheme.get("quant_algo")).lower() for scheme in _schemes(settings)}
    return "fp8_pb_wo" not in algorithms and not algorithms.isdisjoint(FP8)


def _pair_columns(row_pairs: NDArray[Any]) -> Bytes:
    """Repack bytes that hold two rows of one column as bytes that hold two columns of one row."""
    even_columns = row_pairs[:, 0::2]
    odd_columns = row_pairs[:, 1::2]
    result = np.empty((2 * len(row_pairs), even_columns.shape[1]), np.uint8)
    result[0::2] = even_columns & 0x0F | odd_columns << 4
    result[1::2] = even_columns >> 4 | odd_columns & 0xF0
    return result


def _schemes(settings: Settings) -> list[Settings]:
    """List every place of the config that may give an algorithm or a group size."""
    groups = (settings.get("config_groups") or {}).values()
    layers = (settings.get("quantized_layers") or {}).values()
    return [settings, *layers, *(group.get("weights") or {} for group in groups)]


FORMAT = Format(
    check=check,
    marks=("weight_scale",),
    outline=outline,
    codes=codes,
    has_transposed_experts=has_transposed_experts,
    declares_8_bit_activations=declares_8_bit_activations,
)
