"""MXFP4, as gpt-oss has its experts.

An expert's `blocks` are [out, groups, 16] bytes of two E2M1 codes, and its `scales` are
[out, groups] exponents.
"""

import numpy as np

from trtgen.models.quantized.arrays import Bytes, as_bytes
from trtgen.models.quantized.format import Format, Parts, Settings
from trtgen.models.quantized.packed import Packed

GROUP = 32


def outline(parts: Parts, settings: Settings) -> Packed:
    blocks = parts["blocks"]
    scales = parts["scales"]
    if blocks.shape != (*scales.shape, GROUP // 2) or not blocks.dtype == scales.dtype == np.uint8:
        raise ValueError(f"its blocks are not {GROUP // 2} bytes for each byte of its scales")
    size = len(scales), scales.shape[1] * GROUP
    return Packed.from_tiles("e2m1", size, scales, 0, [(1, GROUP)])


def codes(parts: Parts) -> Bytes:
    return as_bytes(parts["blocks"]).reshape(len(parts["blocks"]), -1)


FORMAT = Format(
    check=lambda settings: None, marks=("blocks",), outline=outline, codes=codes, by_output=True
)
