"""AWQ, in the GEMM layout of AutoAWQ.

`qweight` is [in, out], and `scales` and `qzeros` are [groups, out]. Eight outputs share a 32-bit
word: the even ones in its low half, and the odd ones in its high half.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized.arrays import Bytes, blocks, transposed, unpack
from trtgen.models.quantized.format import Format, Parts, Settings, forbid, refusal, require
from trtgen.models.quantized.packed import Packed, runs

LOW = 0x0F0F0F0F


def check(settings: Settings) -> None:
    require(settings, "bits", [None, 4])
    forbid(settings, "rotation", "adapter")
    for field in "version", "checkpoint_format", "format":
        require(settings, field, [None, "gemm"])
    if settings.get("backend") == "llm-awq":
        raise refusal("backend='llm-awq'")


def outline(parts: Parts, settings: Settings) -> Packed:
    scales = parts["scales"]
    groups = runs(len(parts["qweight"]), len(scales), [settings.get("group_size", 128)])
    return Packed.outline("uint4", scales.T, _by_output(parts["qzeros"]), groups)


def codes(parts: Parts) -> Bytes:
    """The words of two inputs give two words with a byte for each output."""
    words = parts["qweight"].view(np.uint32)
    result = np.empty((words.shape[1], 2, 2, 2, len(words) // 2), np.uint8)
    for own in blocks(words.shape[1], len(words), times=2):
        first, second = transposed(words[::2, own]), transposed(words[1::2, own])
        pairs = first & LOW | (second & LOW) << 4, first >> 4 & LOW | (second >> 4 & LOW) << 4
        for odd, byte in np.ndindex(2, 4):
            result[own, byte % 2, odd, byte // 2] = pairs[odd] >> 8 * byte
    return result.reshape(-1, len(words) // 2)


def _by_output(words: NDArray[Any]) -> Bytes:
    halves = unpack(words, 4).reshape(len(words), -1, 2, 4)
    return halves.swapaxes(2, 3).reshape(len(words), -1).T


FORMAT = Format(check=check, marks=("qweight",), outline=outline, codes=codes, by_output=True)
