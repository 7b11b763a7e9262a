"""The weights file: raw tensors, each aligned so that TensorRT can bind it where it lies."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.graph.builder import DType
from trtgen.graph.inputs import Layout, weight_layouts
from trtgen.models.spec import Spec

ALIGNMENT = 256


class Weights:
    """A weights file, mapped into memory."""

    def __init__(self, path: Path, offsets: dict[str, int], spec: Spec, dtype: DType) -> None:
        self.bytes: NDArray[np.uint8] = np.memmap(path, np.uint8, "r")
        self.offsets = dict(offsets)
        self.arrays: dict[str, NDArray[Any]] = {}
        for name, layout in weight_layouts(spec, dtype).items():
            if offsets[name] + layout.bytes > self.bytes.size:
                raise ValueError(f"{path.name} ends before {name} does")
            self.arrays[name] = np.ndarray(layout.shape, layout.dtype, self.bytes, offsets[name])
        if spec.tied:
            self.offsets["head.weight"] = offsets["embedding.weight"]
            self.arrays["head.weight"] = self.arrays["embedding.weight"]


def write_weights(
    path: Path, tensors: Iterable[tuple[str, NDArray[Any], Layout]]
) -> dict[str, int]:
    """Write the tensors, with one in memory at a time, and return their offsets."""
    offsets = {}
    with path.open("wb") as file:
        for name, tensor, layout in tensors:
            with np.errstate(over="ignore"):
                converted = np.ascontiguousarray(tensor, layout.dtype)
            if not np.isfinite(converted).all():
                if np.isfinite(tensor).all():
                    raise TrtgenError(f"{name} overflows {layout.dtype}. Build with bfloat16.")
                raise TrtgenError(f"The checkpoint is damaged: {name} holds NaN or infinity.")
            file.write(bytes(-file.tell() % ALIGNMENT))
            offsets[name] = file.tell()
            file.write(converted.view(np.uint8).data)
            file.write(bytes(layout.bytes - converted.nbytes))
    return offsets
