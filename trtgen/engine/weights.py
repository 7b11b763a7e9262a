"""The weights file: raw tensors, each aligned so that TensorRT can bind it where it lies."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.checksums import CHUNK, checksum, reading
from trtgen.errors import DamagedEngine
from trtgen.graph.inputs import ALIGNMENT, Precision, aliases, stored_tensors
from trtgen.models.config import ModelConfig

READERS = 8

Bytes = NDArray[np.uint8]


class Weights(Mapping[str, NDArray[Any]]):
    """A weights file, held open. Looking up a name reads that tensor.

    Whatever is read is a checked copy, so no later change to the file can reach it.
    """

    def __init__(
        self, path: Path, config: ModelConfig, precision: Precision, checksums: list[str] | None
    ) -> None:
        self._path, self._checksums = path, checksums
        self._tensors = stored_tensors(config, precision)
        self.offsets, self.size = layout(config, precision)
        for alias, (name, tensor) in aliases(config, precision).items():
            self.offsets[alias], self._tensors[alias] = self.offsets[name], tensor

        # Each reader takes a handle of its own, as Windows has no `pread`.
        self._files: SimpleQueue[Any] = SimpleQueue()
        weakref.finalize(self, (opened := ExitStack()).close)
        with reading(path):
            for _ in range(READERS):
                self._files.put(opened.enter_context(path.open("rb")))
            if (size := path.stat().st_size) != self.size:
                raise DamagedEngine(path, f"it has {size} bytes instead of {self.size}")

    @property
    def matrix_bytes(self) -> int:
        """The matrices come first, and the vectors after them."""
        return min(self.offsets[name] for name, t in self._tensors.items() if len(t.shape) == 1)

    def read(self, consume: Callable[[int, Bytes], None]) -> None:
        """Call `consume(offset, chunk)` for all of the file, from several threads and in any order.

        A chunk has passed its check, and its memory is used again once `consume` returns.
        """
        buffers: SimpleQueue[Bytes] = SimpleQueue()
        for buffer in np.empty((READERS, CHUNK), np.uint8):
            buffers.put(buffer)

        def pass_on(offset: int) -> None:
            buffer = buffers.get()
            try:
                self._read_chunk(offset, chunk := buffer[: self.size - offset])
                consume(offset, chunk)
            finally:
                buffers.put(buffer)

        _for_each_chunk(pass_on, 0, self.size)

    def load(self) -> dict[str, NDArray[Any]]:
        """All tensors, in one block of memory that is laid out as the file is."""
        return self.arrays_in(self._copy(0, self.size))

    def arrays_in(self, content: Bytes) -> dict[str, NDArray[Any]]:
        """The tensors as views of the file's bytes."""
        return {
            name: np.ndarray(shape, dtype, content, self.offsets[name])
            for name, (dtype, shape) in self._tensors.items()
        }

    def __getitem__(self, name: str) -> NDArray[Any]:
        tensor, start = self._tensors[name], self.offsets[name]
        content = self._copy(start, start + tensor.size)
        return np.ndarray(tensor.shape, tensor.dtype, content)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _copy(self, start: int, end: int) -> Bytes:
        first, last = start - start % CHUNK, min(end + -end % CHUNK, self.size)
        content = np.empty(last - first, np.uint8)
        _for_each_chunk(lambda at: self._read_chunk(at, content[at - first :][:CHUNK]), first, last)
        return content[start - first : end - first]

    def _read_chunk(self, offset: int, chunk: Bytes) -> None:
        file = self._files.get()
        try:
            with reading(self._path):
                file.seek(offset)
                count = file.readinto(chunk)
        finally:
            self._files.put(file)
        if count < chunk.size:
            raise DamagedEngine(self._path, f"it ends before byte {offset + chunk.size}")
        if self._checksums is not None and checksum(chunk.data) != self._checksums[offset // CHUNK]:
            raise DamagedEngine(
                self._path, f"bytes {offset} to {offset + chunk.size} fail their checksum"
            )


def layout(config: ModelConfig, precision: Precision) -> tuple[dict[str, int], int]:
    """Where each tensor starts, and the size of the file."""
    offsets, end = {}, 0
    for name, tensor in stored_tensors(config, precision).items():
        offsets[name] = end + -end % ALIGNMENT
        end = offsets[name] + tensor.size
    return offsets, end


def _for_each_chunk(function: Callable[[int], None], start: int, end: int) -> None:
    """After an error or Ctrl-C, no further chunk is started."""
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(function, range(start, end, CHUNK)))
