"""AWQ, in the GEMM layout of AutoAWQ.

`qweight` is [in, out], and `scales` and `qzeros` are [groups, out]. Eight outputs share a 32-bit
word: the even ones in its low half, and the odd ones in its high half.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized.arrays import Bytes, blocks, transposed, unpack
from trtgen.models.quantized.format import Format, Parts, Settings, forbid, refusal, require
from trtgen.models.quantized.packed import Packed, group_indices

LOW_NIBBLES = 0x0F0F0F0F


def check(settings: Settings) -> None:
    require(settings, "bits", [None, 4])
    forbid(settings, "rotation", "adapter")
    for field in "version", "checkpoint_format", "format":
        require(settings, field, [None, "gemm"])
    if settings.get("backend") == "llm-awq":
        raise refusal("backend='llm-awq'")


def outline(parts: Parts, settings: Settings) -> Packed:
    scales = parts["scales"]
    groups = group_indices(len(parts["qweight"]), len(scales), [settings.get("group_size", 128)])
    return Packed.outline("uint4", scales.T, _unpack_zeros(parts["qzeros"]), groups)


def codes(parts: Parts) -> Bytes:
    """Transpose to [out, in], with the codes of two neighbouring inputs in each byte."""
    words = parts["qweight"].view(np.uint32)
    num_inputs, num_words = words.shape
    # The three axes of length 2 are the bits of an output's index among the eight of its word.
    result = np.empty((num_words, 2, 2, 2, num_inputs // 2), np.uint8)
    for columns in blocks(num_words, num_inputs, times=2):
        even_inputs = transposed(words[::2, columns])
        odd_inputs = transposed(words[1::2, columns])
        for nibble in range(2):
            low = (even_inputs >> 4 * nibble) & LOW_NIBBLES
            high = (odd_inputs >> 4 * nibble) & LOW_NIBBLES
            pairs = low | (high << 4)
            for byte in range(4):
                result[columns, byte % 2, nibble, byte // 2] = pairs >> 8 * byte
    return result.reshape(-1, num_inputs // 2)


def _unpack_zeros(words: NDArray[Any]) -> Bytes:
    """Return the zero points as [out, groups]."""
    halves = unpack(words, 4).reshape(len(words), -1, 2, 4)
    return halves.swapaxes(2, 3).reshape(len(words), -1).T


FORMAT = Format(check=check, marks=("qweight",), outline=outline, codes=codes, by_output=True)
