"""The weights file: raw tensors, each aligned so that TensorRT can bind it where it lies."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.graph.builder import DType
from trtgen.graph.inputs import ALIGNMENT, aliases, stored_shapes
from trtgen.models.spec import Spec
from trtgen.reporting import in_parallel

WRITERS = 4


class Weights:
    """A weights file, mapped into memory."""

    def __init__(self, path: Path, offsets: dict[str, int], spec: Spec, dtype: DType) -> None:
        self.bytes: NDArray[np.uint8] = np.memmap(path, np.uint8, "r")
        self.offsets = dict(offsets)
        self.arrays: dict[str, NDArray[Any]] = {}
        for name, shape in stored_shapes(spec).items():
            if offsets[name] + math.prod(shape) * dtype.itemsize > self.bytes.size:
                raise ValueError(f"{path.name} ends before {name} does")
            self.arrays[name] = np.ndarray(shape, dtype, self.bytes, offsets[name])
        for alias, name in aliases(spec).items():
            self.offsets[alias], self.arrays[alias] = offsets[name], self.arrays[name]


def write_weights(
    path: Path, read: Callable[[str], NDArray[Any]], spec: Spec, dtype: DType
) -> dict[str, int]:
    """Write the weights, with a few in memory at a time, and return their offsets."""
    offsets, end = {}, 0
    for name, shape in stored_shapes(spec).items():
        offsets[name] = end + -end % ALIGNMENT
        end = offsets[name] + math.prod(shape) * dtype.itemsize
    with path.open("wb") as file:
        file.truncate(end)

    def store(name: str, tensor: NDArray[Any], converted: NDArray[Any]) -> None:
        if not np.isfinite(converted).all():
            if np.isfinite(tensor).all():
                raise TrtgenError(f"{name} overflows {dtype}. Build with dtype bfloat16.")
            raise TrtgenError(f"The checkpoint is damaged: {name} holds NaN or infinity.")
        with path.open("r+b") as file:
            file.seek(offsets[name])
            file.write(converted.view(np.uint8).data)

    @np.errstate(all="ignore")
    def write(name: str) -> None:
        tensor = read(name)
        if name != ("embedding.weight" if spec.tied else "head.weight"):
            return store(name, tensor, np.ascontiguousarray(tensor, dtype))
        mean = tensor.mean(axis=0, dtype=np.float32).astype(dtype)
        centred = np.empty(tensor.shape, dtype)
        np.subtract(tensor, mean, out=centred, dtype=np.float32, casting="unsafe")
        store(name, tensor, centred)
        return store("head.mean", mean, mean)

    in_parallel(write, list(spec.weight_shapes()), "Writing weights", WRITERS)
    return offsets
