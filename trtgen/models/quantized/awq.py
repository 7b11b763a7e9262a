"""AWQ, in the GEMM layout of AutoAWQ.

`qweight` is [in, out], and `scales` and `qzeros` are [groups, out]. Eight outputs share a 32-bit
word: the even ones in its low half, and the odd ones in its high half.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.quantized.format import Format, Parts, Settings, forbid, refusal, require
from trtgen.models.quantized.packed import Bytes, Packed, runs, unpack


def check(settings: Settings) -> None:
    require(settings, "bits", [None, 4])
    forbid(settings, "rotation", "adapter")
    for field in "version", "checkpoint_format", "format":
        require(settings, field, [None, "gemm"])
    if settings.get("backend") == "llm-awq":
        raise refusal("backend='llm-awq'")


def read(parts: Parts, settings: Settings) -> Packed:
    codes, zeros, scales = (
        _by_output(parts["qweight"]),
        _by_output(parts["qzeros"]),
        parts["scales"],
    )
    groups = runs(codes.shape[1], len(scales), [settings.get("group_size", 128)])
    pairs = np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4)
    return Packed("uint4", pairs, scales.T.astype(np.float32), zeros, groups)


def _by_output(words: NDArray[Any]) -> Bytes:
    halves = unpack(words, 4).reshape(len(words), -1, 2, 4)
    return halves.swapaxes(2, 3).reshape(len(words), -1).T


FORMAT = Format(check=check, marks=("qweight",), read=read, by_output=True)
