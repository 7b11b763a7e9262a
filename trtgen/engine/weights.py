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
from trtgen.reporting import progress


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


@np.errstate(all="ignore")
def write_weights(
    path: Path, read: Callable[[str], NDArray[Any]], spec: Spec, dtype: DType
) -> dict[str, int]:
    """Write the weights, with one in memory at a time, and return their offsets."""
    offsets, shapes = {}, stored_shapes(spec)
    head = "embedding.weight" if spec.tied else "head.weight"
    mean = read(head).mean(axis=0, dtype=np.float32).astype(dtype)
    with path.open("wb") as file:
        for name in progress(shapes, "Writing weights", len(shapes)):
            tensor = mean if name == "head.mean" else read(name)
            converted = np.array(tensor, dtype, order="C")
            if name == head:
                np.subtract(tensor, mean, out=converted, dtype=np.float32, casting="unsafe")
            if not np.isfinite(converted).all():
                if np.isfinite(tensor).all():
                    raise TrtgenError(f"{name} overflows {dtype}. Build with dtype bfloat16.")
                raise TrtgenError(f"The checkpoint is damaged: {name} holds NaN or infinity.")
            file.write(bytes(-file.tell() % ALIGNMENT))
            offsets[name] = file.tell()
            file.write(converted.view(np.uint8).data)
            file.write(bytes((math.prod(shapes[name]) - tensor.size) * dtype.itemsize))
    return offsets
