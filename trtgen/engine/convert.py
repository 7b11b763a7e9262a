"""Converting a checkpoint's tensors into the weights file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.weights import layout
from trtgen.errors import TrtgenError
from trtgen.graph import int8
from trtgen.graph.inputs import Precision, matrix_sizes, stored_tensors
from trtgen.graph.packing import INT8, Packing
from trtgen.models.spec import Spec
from trtgen.reporting import in_parallel

WRITERS = 8
NEVER_PACKED = "position_embedding", "router", "delta_gates", "convolution"
BLOCK = 2**18  # weights that are converted at a time


def int8_packings(spec: Spec) -> dict[str, Packing]:
    sizes = matrix_sizes(spec)
    modules = [name for name in sizes if not name.endswith(NEVER_PACKED)]
    for name in modules:
        if sizes[name][1] % int8.PER_WORD:
            raise TrtgenError(f"For 8 bits, {name}.weight needs a width that 4 divides.")
    return dict.fromkeys([*modules, "head"], INT8)


def write_weights(
    path: Path, read: Callable[[str], NDArray[Any]], spec: Spec, precision: Precision
) -> dict[str, int]:
    """Write the weights, with a few in memory at a time, and return their offsets."""
    tensors, (offsets, end) = stored_tensors(spec, precision), layout(spec, precision)
    with path.open("wb") as file:
        file.truncate(end)

    def store(name: str, values: NDArray[Any], first_row: int = 0) -> None:
        with path.open("r+b") as file:
            file.seek(offsets[name] + first_row * values[:1].nbytes)
            file.write(values.view(np.uint8).data)

    def rounded(name: str, values: NDArray[Any]) -> NDArray[Any]:
        converted = np.ascontiguousarray(values, precision.dtype)
        if _is_finite(converted):
            return converted
        if np.isfinite(values).all():
            raise TrtgenError(f"{name} overflows {precision.dtype}. Build with dtype bfloat16.")
        raise TrtgenError(f"The checkpoint is damaged: {name} holds NaN or infinity.")

    @np.errstate(all="ignore")
    def write(name: str) -> None:
        tensor, mean, columns = read(name), None, np.ones(1, np.float32)
        if name == ("embedding.weight" if spec.tied else "head.weight"):
            store("head.mean", mean := rounded(name, tensor.mean(axis=0, dtype=np.float32)))
            if "head" in precision.packings:
                store("head.column_scales", columns := _column_scales(tensor, mean))
        for row, block in _blocks(tensor, mean):
            block = rounded(name, block)
            if tensors[name].dtype == np.int32:
                block, scales = int8.pack(np.divide(block, columns, dtype=np.float32))
                store(name.removesuffix("weight") + "scales", scales, row)
            store(name, block, row)

    in_parallel(write, list(spec.weight_shapes()), "Writing weights", WRITERS)
    return offsets


def _is_finite(values: NDArray[Any]) -> bool:
    """By their bits, as NumPy is ten times slower with floats of 16 bits."""
    bits, infinity = (x.view(f"u{x.itemsize}") for x in (values, np.array(np.inf, values.dtype)))
    return bool((bits << 1).max() < infinity << 1)


def _blocks(tensor: NDArray[Any], mean: NDArray[Any] | None) -> Iterator[tuple[int, NDArray[Any]]]:
    """A few rows at a time, less `mean`, each with the number of its first."""
    rows = max(1, BLOCK // tensor[:1].size)
    for row in range(0, len(tensor), rows):
        block = tensor[row : row + rows]
        yield row, block if mean is None else np.subtract(block, mean, dtype=np.float32)


def _column_scales(head: NDArray[Any], mean: NDArray[Any]) -> NDArray[Any]:
    squares = sum(np.square(block).sum(axis=0) for _, block in _blocks(head, mean))
    return np.where(squares, np.sqrt(squares / len(head)), np.float32(1))
