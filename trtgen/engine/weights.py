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
from trtgen.graph.packing import Stored, round_up
from trtgen.models.config import ModelConfig

NUM_READERS = 8

Bytes = NDArray[np.uint8]


class TensorFile(Mapping[str, NDArray[Any]]):
    """A weights file, held open. Looking up a name reads that tensor.

    Every read gives a copy that has passed its checksum, so later changes to the file do no harm.
    """

    def __init__(self, path: Path, tensors: dict[str, Stored], checksums: list[str] | None) -> None:
        self._path = path
        self._checksums = checksums
        self._tensors = tensors
        self.offsets, self.size = offsets_of(tensors)

        # Each reader takes a handle of its own, as Windows has no `pread`.
        self._files: SimpleQueue[Any] = SimpleQueue()
        opened = ExitStack()
        weakref.finalize(self, opened.close)
        with reading(path):
            for _ in range(NUM_READERS):
                self._files.put(opened.enter_context(path.open("rb")))
            size = path.stat().st_size
            if size != self.size:
                raise DamagedEngine(path, f"it has {size} bytes instead of {self.size}")

    @property
    def matrix_bytes(self) -> int:
        """The size of the file's first part, which holds the weights of all matrices."""
        return min(self.offsets[name] for name, t in self._tensors.items() if len(t.shape) == 1)

    def read(self, consume: Callable[[int, Bytes], None]) -> None:
        """Call `consume(offset, chunk)` for all of the file, from several threads and in any order.

        A chunk has passed its check, and its memory is used again once `consume` returns.
        """
        buffers: SimpleQueue[Bytes] = SimpleQueue()
        for buffer in np.empty((NUM_READERS, CHUNK), np.uint8):
            buffers.put(buffer)

        def pass_on(offset: int) -> None:
            buffer = buffers.get()
            try:
                chunk = buffer[: self.size - offset]
                self._read_chunk(offset, chunk)
                consume(offset, chunk)
            finally:
                buffers.put(buffer)

        _for_each_chunk(pass_on, 0, self.size)

    def load(self) -> dict[str, NDArray[Any]]:
        """Read all tensors into one block of memory that is laid out as the file is."""
        return self.arrays_in(self._copy(0, self.size))

    def arrays_in(self, content: Bytes) -> dict[str, NDArray[Any]]:
        """Return the tensors as views of the file's bytes."""
        return {
            name: np.ndarray(shape, dtype, content, self.offsets[name])
            for name, (dtype, shape) in self._tensors.items()
        }

    def __getitem__(self, name: str) -> NDArray[Any]:
        tensor = self._tensors[name]
        start = self.offsets[name]
        content = self._copy(start, start + tensor.size)
        return np.ndarray(tensor.shape, tensor.dtype, content)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _copy(self, start: int, end: int) -> Bytes:
        """Read a range of bytes. Only whole chunks can be checked, so whole chunks are read."""
        first = start - start % CHUNK
        last = min(round_up(end, CHUNK), self.size)
        content = np.empty(last - first, np.uint8)

        def read_into_content(offset: int) -> None:
            self._read_chunk(offset, content[offset - first :][:CHUNK])

        _for_each_chunk(read_into_content, first, last)
        return content[start - first : end - first]

    def _read_chunk(self, offset: int, chunk: Bytes) -> None:
        file = self._files.get()
        try:
            with reading(self._path):
                file.seek(offset)
                num_read = file.readinto(chunk)
        finally:
            self._files.put(file)
        if num_read < chunk.size:
            raise DamagedEngine(self._path, f"it ends before byte {offset + chunk.size}")
        if self._checksums is not None and checksum(chunk.data) != self._checksums[offset // CHUNK]:
            raise DamagedEngine(
                self._path, f"bytes {offset} to {offset + chunk.size} fail their checksum"
            )


class Weights(TensorFile):
    """A decoder's weights file. A name may also stand for a view of a stored tensor."""

    def __init__(
        self, path: Path, config: ModelConfig, precision: Precision, checksums: list[str] | None
    ) -> None:
        super().__init__(path, stored_tensors(config, precision), checksums)
        for alias, (name, tensor) in aliases(config, precision).items():
            self.offsets[alias] = self.offsets[name]
            self._tensors[alias] = tensor


def layout(config: ModelConfig, precision: Precision) -> tuple[dict[str, int], int]:
    return offsets_of(stored_tensors(config, precision))


def offsets_of(tensors: Mapping[str, Stored]) -> tuple[dict[str, int], int]:
    """Return the offset of each tensor, and the size of the file."""
    offsets = {}
    end = 0
    for name, tensor in tensors.items():
        offsets[name] = round_up(end, ALIGNMENT)
        end = offsets[name] + tensor.size
    return offsets, end


def _for_each_chunk(function: Callable[[int], None], start: int, end: int) -> None:
    """Call `function` with each chunk's offset, in threads. An error or Ctrl-C stops the rest."""
    with ThreadPoolExecutor(NUM_READERS) as pool:
        list(pool.map(function, range(start, end, CHUNK)))
