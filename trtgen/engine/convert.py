"""Converting a checkpoint's tensors into the weights file."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen import host
from trtgen.engine.packings import Choice
from trtgen.engine.rounding import rounded
from trtgen.engine.weights import layout
from trtgen.errors import TrtgenError
from trtgen.graph.packing import Tensors
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.draft_heads.checkpoint import DraftHeadCheckpoint
from trtgen.models.quantized.arrays import Floats, blocks, cast
from trtgen.models.quantized.packed import Packed
from trtgen.reporting import in_parallel

TENSORS = 8  # in memory at a time
STRIPE = 8  # blocks that a thread converts and then writes


def write_weights(
    path: Path, checkpoint: Checkpoint | DraftHeadCheckpoint, choice: Choice
) -> dict[str, int]:
    """Write the weights, and return their offsets."""
    offsets, end = layout(checkpoint.config, choice.precision)
    with path.open("wb") as file:
        file.truncate(end)
    with ThreadPoolExecutor(host.threads()) as pool:
        writer = _Writer(path, offsets, checkpoint, choice, pool)
        in_parallel(
            writer.write, list(checkpoint.config.weight_shapes()), "Writing weights", TENSORS
        )
    return offsets


class _Writer:
    def __init__(
        self,
        path: Path,
        offsets: dict[str, int],
        checkpoint: Checkpoint | DraftHeadCheckpoint,
        choice: Choice,
        pool: Executor,
    ) -> None:
        self._path, self._offsets, self._checkpoint, self._pool = path, offsets, checkpoint, pool
        (self._dtype, self._packings), self._kept = choice.precision, choice.kept

    def write(self, name: str) -> None:
        module, _, kind = name.rpartition(".")
        packing = self._packings.get(module) if kind == "weight" else None
        if packing and module in self._kept and (matrix := self._checkpoint.packed(name)):
            size = len(matrix.codes), len(matrix.groups)
            self._stream(module, size, lambda rows: packing.pack(_checked(name, matrix[rows])))
            return
        tensor, mean, columns = self._checkpoint.read(name), None, None
        if name == ("embedding.weight" if self._checkpoint.config.tied else "head.weight"):
            mean, columns = self._centre(name, tensor)

        @np.errstate(all="ignore")
        def convert(rows: slice) -> Tensors:
            block = tensor[rows] if mean is None else cast(tensor[rows]) - mean
            if not packing:
                return {kind: self._in_dtype(name, block)}
            block = cast(block) if columns is None else block / columns
            parts = rounded(_finite(name, block), packing)
            self._refuse_overflow(name, block, parts["scales"])
            return parts

        def stripe(rows: slice) -> Tensors:
            own = blocks(rows.stop - rows.start, tensor[:1].size)
            done = [convert(slice(rows.start + b.start, rows.start + b.stop)) for b in own]
            return {part: np.concatenate([parts[part] for parts in done]) for part in done[0]}

        self._stream(module, (len(tensor), tensor[:1].size), stripe)

    def _stream(self, module: str, size: tuple[int, int], make: Callable[[slice], Tensors]) -> None:
        def write(rows: slice) -> None:
            self._store(module, make(rows), rows.start)

        list(self._pool.map(write, blocks(*size, times=STRIPE)))

    def _store(self, module: str, parts: Tensors, first_row: int = 0) -> None:
        with self._path.open("r+b") as file:
            for part, values in parts.items():
                before = 0 if part == "order" else first_row * values[:1].nbytes
                file.seek(self._offsets[f"{module}.{part}"] + before)
                file.write(values.view(np.uint8).data)

    def _centre(self, name: str, head: NDArray[Any]) -> tuple[Floats, Floats | None]:
        """Store the head's mean row, and the scales of its columns if it is packed."""

        def average(term: Callable[[Floats], Floats]) -> Floats:
            total = np.errstate(all="ignore")(lambda rows: term(cast(head[rows])).sum(axis=0))
            with np.errstate(all="ignore"):
                return np.asarray(sum(self._pool.map(total, blocks(*head.shape))) / len(head))

        self._store("head", {"mean": (stored := self._in_dtype(name, average(lambda x: x)))})
        mean = cast(stored)
        if "head" not in self._packings:
            return mean, None
        squares = average(lambda x: np.square(x - mean))
        columns = np.where(squares, np.sqrt(squares), np.float32(1))
        self._store("head", {"column_scales": columns})
        return mean, columns

    def _in_dtype(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        self._refuse_overflow(name, values, converted := cast(values, self._dtype))
        return converted

    def _refuse_overflow(self, name: str, values: NDArray[Any], result: NDArray[Any]) -> None:
        if not _is_finite(result):
            _finite(name, values)
            raise TrtgenError(f"{name} overflows {self._dtype}. Build with dtype bfloat16.")


def _checked(name: str, matrix: Packed) -> Packed:
    _finite(name, matrix.scales)
    if matrix.kind == "e4m3" and (matrix.codes | 128).max() == 255:
        raise _damaged(name)
    return matrix


def _finite(name: str, values: NDArray[Any]) -> NDArray[Any]:
    if not _is_finite(values):
        raise _damaged(name)
    return values


def _damaged(name: str) -> TrtgenError:
    return TrtgenError(f"The checkpoint is damaged: {name} holds NaN or infinity.")


def _is_finite(values: NDArray[Any]) -> bool:
    """By their bits, as NumPy is ten times slower with floats of 16 bits."""
    bits, infinity = (x.view(f"u{x.itemsize}") for x in (values, np.array(np.inf, values.dtype)))
    return bool((bits << 1).max() < infinity << 1)
