"""Converting a checkpoint's tensors into the weights file."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trtgen import host
from trtgen.engine.packings import Choice
from trtgen.engine.rounding import rounded
from trtgen.engine.weights import layout
from trtgen.errors import TrtgenError
from trtgen.graph.packing import SHARED_BY_ROWS, Packing, Tensors
from trtgen.models.config import ModelConfig
from trtgen.models.quantized.arrays import Floats, blocks, cast
from trtgen.models.quantized.packed import Packed
from trtgen.reporting import in_parallel

MAX_TENSORS_IN_MEMORY = 8
BLOCKS_PER_WRITE = 8  # A thread converts this many blocks of rows, and then writes them at once.

# This function gets a stored tensor's name, a byte offset in it, and the values that belong there.
Store = Callable[[str, int, NDArray[Any]], None]


class WeightSource(Protocol):
    """A checkpoint, or the new tensors of a loaded model."""

    @property
    def config(self) -> ModelConfig: ...

    def read(self, name: str) -> NDArray[Any]: ...

    def packed(self, name: str) -> Packed | None: ...


def write_weights(path: Path, checkpoint: WeightSource, choice: Choice) -> dict[str, int]:
    """Write the weights file, and return the offset of each tensor in it."""
    offsets, size = layout(checkpoint.config, choice.precision)
    with path.open("wb") as file:
        file.truncate(size)

    def store(name: str, offset: int, values: NDArray[Any]) -> None:
        with path.open("r+b") as file:
            file.seek(offsets[name] + offset)
            file.write(values.view(np.uint8).data)

    with ThreadPoolExecutor(host.threads()) as pool:
        converter = Converter(checkpoint, choice, pool, store)
        names = list(checkpoint.config.weight_shapes())
        in_parallel(converter.write, names, "Writing weights", MAX_TENSORS_IN_MEMORY)
    return offsets


def lm_head_name(config: ModelConfig) -> str:
    return "embedding.weight" if config.tied else "head.weight"


class Converter:
    """Converts tensors and stores them, from several threads and a few rows at a time."""

    def __init__(
        self, checkpoint: WeightSource, choice: Choice, pool: Executor, store: Store
    ) -> None:
        self._checkpoint = checkpoint
        self._pool = pool
        self._store_values = store
        self._dtype = choice.precision.dtype
        self._packings = choice.precision.packings
        self._kept = choice.kept

    def write(self, name: str) -> None:
        """Convert and write one of the model's weights."""
        module, _, kind = name.rpartition(".")
        packing = self._packings.get(module) if kind == "weight" else None
        if packing and module in self._kept and (matrix := self._checkpoint.packed(name)):
            self._repack(name, matrix, packing)
        else:
            self._convert(name, packing)

    def _repack(self, name: str, matrix: Packed, packing: Packing) -> None:
        """Write a matrix that the checkpoint has quantized, with every value unchanged."""

        def repack(rows: slice) -> Tensors:
            block = matrix[rows]
            _require_finite(name, block.scales)
            if block.input_scales is not None:
                _require_finite(name, block.input_scales)
            if block.kind == "e4m3" and (block.codes | 0x80).max() == 0xFF:  # E4M3's NaN
                raise _damaged(name)
            return packing.pack(block)

        self._write_in_blocks(name, len(matrix.codes), len(matrix.groups), repack)

    def _convert(self, name: str, packing: Packing | None) -> None:
        """Write a tensor in the engine's dtype, or quantize it if it has a packing."""
        tensor = self._checkpoint.read(name)
        row_size = tensor[:1].size
        mean_row = column_scales = None
        if name == lm_head_name(self._checkpoint.config):
            mean_row, column_scales = self._write_lm_head_statistics(name, tensor)

        @np.errstate(all="ignore")
        def convert_block(block: NDArray[Any]) -> Tensors:
            if mean_row is not None:
                block = cast(block) - mean_row
            if not packing:
                return {name.rpartition(".")[2]: self._to_dtype(name, block)}
            block = cast(block) if column_scales is None else block / column_scales
            _require_finite(name, block)
            quantized = rounded(block, packing)
            self._refuse_overflow(name, block, quantized["scales"])
            return quantized

        def convert(rows: slice) -> Tensors:
            values = tensor[rows]
            done = [convert_block(values[block]) for block in blocks(len(values), row_size)]
            return {part: np.concatenate([block[part] for block in done]) for part in done[0]}

        self._write_in_blocks(name, len(tensor), row_size, convert)

    def _write_in_blocks(
        self, name: str, num_rows: int, row_size: int, convert: Callable[[slice], Tensors]
    ) -> None:
        def write(rows: slice) -> None:
            self._store(name.rpartition(".")[0], convert(rows), rows.start)

        list(self._pool.map(write, blocks(num_rows, row_size, times=BLOCKS_PER_WRITE)))

    def _store(self, module: str, tensors: Tensors, first_row: int = 0) -> None:
        for part, values in tensors.items():
            offset = 0 if part in SHARED_BY_ROWS else first_row * values[:1].nbytes
            self._store_values(f"{module}.{part}", offset, values)

    def _write_lm_head_statistics(
        self, name: str, head: NDArray[Any]
    ) -> tuple[Floats, Floats | None]:
        """Write and return the LM head's mean row, and its column scales if it is quantized.

        `stored_tensors` in graph/inputs.py says why the head is stored without them.
        """
        stored_mean = self._to_dtype(name, self._mean_over_rows(head, lambda rows: rows))
        self._store("head", {"mean": stored_mean})
        mean_row = cast(stored_mean)
        if "head" not in self._packings:
            return mean_row, None
        variances = self._mean_over_rows(head, lambda rows: np.square(rows - mean_row))
        column_scales = np.where(variances, np.sqrt(variances), np.float32(1))
        self._store("head", {"column_scales": column_scales})
        return mean_row, column_scales

    @np.errstate(all="ignore")
    def _mean_over_rows(self, matrix: NDArray[Any], function: Callable[[Floats], Floats]) -> Floats:
        @np.errstate(all="ignore")  # Each thread has its own error state.
        def block_sum(rows: slice) -> Any:
            return function(cast(matrix[rows])).sum(axis=0)

        return np.asarray(sum(self._pool.map(block_sum, blocks(*matrix.shape))) / len(matrix))

    def _to_dtype(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        converted = cast(values, self._dtype)
        self._refuse_overflow(name, values, converted)
        return converted

    def _refuse_overflow(self, name: str, values: NDArray[Any], result: NDArray[Any]) -> None:
        if not is_finite(result):
            _require_finite(name, values)
            raise TrtgenError(f"{name} overflows {self._dtype}. Build with dtype bfloat16.")


def _require_finite(name: str, values: NDArray[Any]) -> None:
    if not is_finite(values):
        raise _damaged(name)


def _damaged(name: str) -> TrtgenError:
    return TrtgenError(f"The checkpoint is damaged: {name} holds NaN or infinity.")


def is_finite(values: NDArray[Any]) -> bool:
    """Tell whether all values are finite. `np.isfinite` is ten times slower on 16-bit floats."""
    unsigned = f"u{values.itemsize}"
    infinity = np.array(np.inf, values.dtype).view(unsigned)
    return bool((values.view(unsigned) << 1).max() < infinity << 1)  # The shift drops the sign.
