"""FP8, as transformers, DeepSeek, AutoFP8 and FBGEMM save it.

`weight` is E4M3, with a scale for the tensor, for each row or for each block. The scale
multiplies, also under the name `weight_scale_inv`.
"""

import ml_dtypes

from trtgen.models.quantized.arrays import as_bytes
from trtgen.models.quantized.format import Format, Parts, Settings, forbid, require
from trtgen.models.quantized.packed import Packed


def check(settings: Settings) -> None:
    require(settings, "fmt", [None, "e4m3"])
    forbid(settings, "weight_scale_semantics")  # This marks GPTQModel's FP8, whose scales divide.


def outline(parts: Parts, settings: Settings) -> Packed:
    codes = parts["weight"]
    if codes.dtype != ml_dtypes.float8_e4m3fn:
        raise ValueError(f"its weight is {codes.dtype}, and not float8_e4m3fn")
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    block_size = settings.get("weight_block_size", (128, 128))
    sizes = [block_size] if block_size else []
    return Packed.from_tiles("e4m3", codes.shape, scales, 0, sizes)


FORMAT = Format(
    check=check,
    marks=("weight_scale", "weight_scale_inv"),
    outline=outline,
    codes=lambda parts: as_bytes(parts["weight"]),
    declares_8_bit_activations=lambda settings: True,  # They are either dynamic or static.
)
