"""The pool of LoRA adapters on the CPU."""

from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.adapter_pool import AdapterPool


class CpuAdapterMemory:
    def __init__(self, pool: AdapterPool) -> None:
        self.pool = pool
        self._pages = np.zeros((pool.num_pages, pool.layout.page_size), pool.dtype)
        self.arrays = pool.layout.tensors_in(self._pages)

    def upload(self, first_page: int, pages: NDArray[Any]) -> Future[None]:
        """Copy the pages at once, as the layers of every submitted step have run already."""
        self._pages[first_page : first_page + len(pages)] = pages
        done = Future[None]()
        done.set_result(None)
        return done
