"""A copy of GPU memory on the host, which holds a model's weights during sleep."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from trtgen import host
from trtgen.engine.weights import Bytes
from trtgen.executor.cuda.driver import Gpu, call

CHUNK_BYTES = 8 * 2**20
MAX_THREADS = 16


class PinnedBuffer(NamedTuple):
    address: int
    content: Bytes
    copied: int  # This event follows the buffer's latest copy.


class HostBackup:
    """Pageable memory, which several threads copy in chunks through small pinned buffers.

    Pinning all of it would take longer than the copy, as the driver clears the pages in one thread.
    """

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        self._content = np.empty(size, np.uint8)
        self.address = self._content.ctypes.data
        self._offsets = range(0, size, CHUNK_BYTES)
        self._num_threads = min(host.visible_cores(), MAX_THREADS, len(self._offsets))
        self._buffers: SimpleQueue[PinnedBuffer] = SimpleQueue()
        with gpu:
            for _ in range(self._num_threads):
                address, pinned = gpu.pinned(CHUNK_BYTES)
                content = np.frombuffer(pinned, np.uint8)
                self._buffers.put(PinnedBuffer(address, content, gpu.event(blocking=True)))
        gpu.on_close(self._free)

    def download(self, source: int) -> None:
        """Fill the backup from this GPU address, once the queued work is done."""

        def copy(offset: int, chunk: Bytes, buffer: PinnedBuffer) -> None:
            self._transfer(buffer.address, source + offset, chunk.size, buffer.copied)
            chunk[:] = buffer.content[: chunk.size]

        self._for_each_chunk(copy)

    def upload(self, target: int) -> None:
        """Copy the backup to this GPU address, once the queued work is done."""

        def copy(offset: int, chunk: Bytes, buffer: PinnedBuffer) -> None:
            buffer.content[: chunk.size] = chunk
            self._transfer(target + offset, buffer.address, chunk.size, buffer.copied)

        self._for_each_chunk(copy)

    def _for_each_chunk(self, copy: Callable[[int, Bytes, PinnedBuffer], None]) -> None:
        def copy_with_buffer(offset: int) -> None:
            buffer = self._buffers.get()
            try:
                copy(offset, self._content[offset : offset + CHUNK_BYTES], buffer)
            finally:
                self._buffers.put(buffer)

        with ThreadPoolExecutor(self._num_threads) as pool:
            list(pool.map(copy_with_buffer, self._offsets))

    def _transfer(self, target: int, source: int, size: int, event: int) -> None:
        """Copy and wait. All threads share one stream, as more streams slow down later kernels."""
        with self._gpu:
            call(cu.cuMemcpyAsync, target, source, size, self._gpu.stream)
            call(cu.cuEventRecord, event, self._gpu.stream)
            call(cu.cuEventSynchronize, event)

    def _free(self) -> None:
        del self._content
