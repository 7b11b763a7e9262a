"""The pool of LoRA adapters on a GPU. A thread fills it through a stream of its own."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from trtgen.executor.cuda.driver import Gpu, call, call_holding_gil
from trtgen.graph.adapter_pool import AdapterPool

# An upload passes through this much pinned memory. A copy from pageable memory would keep the
# driver busy, and pinning each adapter would stop the GPU.
MAX_CHUNK_BYTES = 16 * 2**20


class CudaAdapterMemory:
    def __init__(self, gpu: Gpu, pool: AdapterPool) -> None:
        self.pool = pool
        self._gpu = gpu
        self._start = gpu.zeros(pool.num_bytes)
        # These are the tensors of page 0. The kernels find those of the other pages.
        self.addresses = {
            name: self._start + offset * pool.dtype.itemsize
            for name, offset in pool.layout.offsets.items()
        }

        _, pinned = gpu.pinned(min(pool.page_bytes, MAX_CHUNK_BYTES))
        self._chunk = np.frombuffer(pinned, np.uint8)
        self._steps_done = gpu.event(blocking=True)
        self._stream = gpu.new_stream()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trtgen-adapters")
        gpu.on_close(self._thread.shutdown, cancel_futures=True)

    def upload(self, first_page: int, pages: NDArray[Any]) -> Future[None]:
        with self._gpu:  # An earlier upload that has yet to start then waits for these steps too.
            call_holding_gil("cuEventRecord", self._steps_done, self._gpu.stream)
        address = self._start + first_page * self.pool.page_bytes
        return self._thread.submit(self._copy, address, pages.view(np.uint8).ravel())

    def wait_for_uploads(self) -> None:
        self._thread.submit(lambda: None).result()

    def _copy(self, address: int, content: NDArray[np.uint8]) -> None:
        with self._gpu:
            call(cu.cuEventSynchronize, self._steps_done)
            for start in range(0, content.size, self._chunk.size):
                part = content[start : start + self._chunk.size]
                self._chunk[: part.size] = part
                call(cu.cuMemcpyHtoDAsync, address + start, self._chunk, part.size, self._stream)
                call(cu.cuStreamSynchronize, self._stream)
