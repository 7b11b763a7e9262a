"""GPTQ, as AutoGPTQ and GPTQModel save it.

`qweight` is [in, out], with consecutive inputs in a 32-bit word. `scales` and `qzeros` are
[groups, out], the latter with consecutive outputs in a word. `g_idx` is each input's group.
"""

import numpy as np

from trtgen.models.quantized.arrays import Bytes, as_bytes, transposed, unpack
from trtgen.models.quantized.format import Format, Parts, Settings, forbid, require
from trtgen.models.quantized.packed import UNSIGNED, Packed, bits_of, group_indices

ONES = {4: 0x11111111, 8: 0x01010101}  # A word with 1 in each code, by the bits of a code.


def check(settings: Settings) -> None:
    require(settings, "bits", [4, 8])
    require(settings, "pack_dtype", [None, "int32"])
    forbid(settings, "is_marlin_format", "rotation", "adapter")
    for field in "checkpoint_format", "format":
        require(settings, field, [None, "gptq", "gptq_v2"])


def outline(parts: Parts, settings: Settings) -> Packed:
    codes = parts["qweight"]
    scales = parts["scales"]
    words = parts["qzeros"].view(np.uint32)
    groups = parts.get("g_idx", np.zeros(len(codes) * 32 // int(settings["bits"]), np.int32))
    if not groups.any():  # Early checkpoints leave it out, or empty.
        groups = group_indices(len(groups), len(scales), [settings.get("group_size", 128)])
    bits = bits_of(len(codes), len(groups))
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if version.lower() == "gptq":
        # Version 1 subtracts ONES from each whole word of zero points, so add it to whole words.
        words = words + np.uint32(ONES[bits])
    zeros = unpack(words, bits)[:, : scales.shape[1]]
    return Packed.outline(UNSIGNED[bits], scales.T, zeros.T, groups)


def codes(parts: Parts) -> Bytes:
    return as_bytes(transposed(parts["qweight"]))


FORMAT = Format(check=check, marks=("qweight",), outline=outline, codes=codes, by_output=True)
