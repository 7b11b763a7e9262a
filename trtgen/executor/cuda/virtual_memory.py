"""GPU memory that can be given back and taken again at the same address, so graphs stay valid."""

from cuda.bindings import driver as cu

from trtgen.executor.cuda.driver import Gpu, call
from trtgen.graph.packing import round_up

GRANULARITY = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
# A kernel's wide load may reach just past the end of a tensor, and must find memory there.
SPARE_BYTES = 4096


class Region:
    """A range of GPU addresses whose memory can be released and acquired again.

    It starts out acquired. Both methods need the GPU's context, and may be called twice. Some
    virtual GPUs lack virtual memory management. There a region is plain memory, and stays acquired.
    """

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        self._is_mapped = False
        self._is_ready = False
        self.size = size
        if not gpu.has_virtual_memory:
            self.address = gpu.zeros(size)
            return
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = gpu.target.ordinal
        granularity = call(cu.cuMemGetAllocationGranularity, self._properties, GRANULARITY)
        self.size = round_up(size + SPARE_BYTES, int(granularity))
        self.address = int(call(cu.cuMemAddressReserve, self.size, 0, 0, 0))
        gpu.on_close(self._close)
        self.acquire()

    def acquire(self) -> None:
        """Put zeroed memory behind the addresses."""
        if self._is_ready:
            return
        if not self._is_mapped:
            handle = call(cu.cuMemCreate, self.size, self._properties, 0)
            try:
                call(cu.cuMemMap, self.address, self.size, 0, handle, 0)
                self._is_mapped = True
            finally:
                cu.cuMemRelease(handle)  # The mapping keeps the memory until it is unmapped.
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self._gpu.target.ordinal
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call(cu.cuMemSetAccess, self.address, self.size, [access], 1)
        self._gpu.fill(self.address, 0, self.size)
        self._is_ready = True

    def release(self) -> None:
        """Free the memory once the queued work is done. The addresses stay reserved."""
        if self._is_mapped:
            self._gpu.synchronize()
            self._is_ready = False
            call(cu.cuMemUnmap, self.address, self.size)
            self._is_mapped = False

    def _close(self) -> None:
        """Free the memory and the addresses. Errors are ignored, as the GPU may have failed."""
        if self._is_mapped:
            cu.cuMemUnmap(self.address, self.size)
        cu.cuMemAddressFree(self.address, self.size)
