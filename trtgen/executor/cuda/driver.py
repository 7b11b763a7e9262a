"""The CUDA driver, with errors as exceptions and resources that free themselves."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import Device
from numpy.typing import NDArray

from trtgen.errors import DeviceError, TrtgenError
from trtgen.kernels.compile import Target

MIN_CUDA = 13
NOT_READY = int(cu.CUresult.CUDA_ERROR_NOT_READY)


class OutOfMemory(DeviceError):
    pass


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a driver function and return its result, without the status in front."""
    status, *results = function(*arguments)
    if status:
        raise _error(function.__name__, status)
    return results[0] if len(results) == 1 else results


@contextmanager
def device_errors(action: str) -> Iterator[None]:
    """Turn any error of cuda.core into ours. Its class of errors is private before version 1.3."""
    try:
        yield
    except Exception as error:
        raise DeviceError(f"{action} failed: {error}. Run `trtgen doctor`.") from error


def call_holding_gil(name: str, *handles: int) -> bool:
    """Call a function that does not wait, and keep the GIL. False means "not ready".

    Beside a thread that computes, each call that releases the GIL takes 5 ms to get the GIL back.
    """
    status = _function_holding_gil(name, len(handles))(*handles)
    if status and status != NOT_READY:
        raise _error(name, status)
    return not status


def cuda_version() -> tuple[int, int]:
    """Return the latest CUDA version that the driver supports."""
    return divmod(int(call(cu.cuDriverGetVersion)) // 10, 100)


def device_count() -> int:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:  # There is no driver library.
        return 0
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return 0
    call(cu.cuInit, 0)
    if (major := cuda_version()[0]) < MIN_CUDA:
        raise TrtgenError(
            f"The NVIDIA driver supports CUDA {major}, and trtgen needs CUDA {MIN_CUDA}. "
            'Install driver 580 or later, or use device="cpu".'
        )
    return int(call(cu.cuDeviceGetCount))


class Gpu:
    """A GPU's primary context, and a stream of our own.

    `with gpu:` makes the context current, and then gives the thread back the one it had.
    """

    has_virtual_memory = False

    def __init__(self, ordinal: int) -> None:
        with device_errors(f"Opening GPU {ordinal}"):
            device = Device(ordinal)
        self.handle = call(cu.cuDeviceGet, ordinal)
        properties = device.properties
        transfers_per_second = 2 * 1000 * properties.memory_clock_rate  # The clock is in kHz.
        self.target = Target(
            device.name,
            int(device.arch),
            properties.multiprocessor_count,
            properties.max_shared_memory_per_block_optin,
            ordinal,
            exclusive=bool(properties.compute_mode),
            bandwidth=transfers_per_second * properties.global_memory_bus_width / 8,
        )
        # The most bytes that one hint for the L2 cache can cover. See capture.py.
        self.largest_hint: int = properties.max_access_policy_window_size
        self.has_virtual_memory = bool(properties.virtual_memory_management_supported)
        self._context = int(call(cu.cuDevicePrimaryCtxRetain, self.handle))
        self._cleanup = ExitStack()
        self.on_close = self._cleanup.callback
        with self:
            self.stream = self.new_stream()

    def __enter__(self) -> None:
        call_holding_gil("cuCtxPushCurrent", self._context)

    def __exit__(self, *exception: object) -> None:
        _function_holding_gil("cuCtxPopCurrent", 1)(None)

    def close(self) -> None:
        with self:
            cu.cuStreamSynchronize(self.stream)
            self._cleanup.close()
        cu.cuDevicePrimaryCtxRelease(self.handle)

    def free_bytes(self) -> int:
        return int(call(cu.cuMemGetInfo)[0])

    def zeros(self, size: int) -> int:
        """Allocate zeroed memory, outside cuda.core's pool, which would keep it after `close`."""
        address = call(cu.cuMemAlloc, max(size, 1))
        self.on_close(cu.cuMemFree, address)
        self.fill(int(address), 0, size)
        return int(address)

    def uploaded(self, array: NDArray[Any]) -> int:
        """Allocate GPU memory, queue a copy of the array into it, and return its address."""
        address = self.zeros(array.nbytes)
        self.upload(address, array)
        return address

    def pinned(self, size: int) -> tuple[int, memoryview]:
        """Allocate zeroed host memory that the GPU can reach at the same address."""
        address = call(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_DEVICEMAP)
        self.on_close(cu.cuMemFreeHost, address)
        ctypes.memset(int(address), 0, size)
        return int(address), memoryview((ctypes.c_char * size).from_address(int(address))).cast("B")

    def new_stream(self) -> int:
        stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.on_close(cu.cuStreamDestroy, stream)
        return int(stream)

    def event(self, blocking: bool) -> int:
        sleeping = cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC if blocking else 0
        event = call(cu.cuEventCreate, sleeping | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.on_close(cu.cuEventDestroy, event)
        return int(event)

    def upload(self, target: int, array: NDArray[Any]) -> None:
        """Queue a copy to the GPU. The driver first copies `array` to a buffer of its own."""
        call(cu.cuMemcpyHtoDAsync, target, array, array.nbytes, self.stream)

    def download(self, source: int, *shape: int) -> NDArray[np.float32]:
        """Copy an FP32 array to the host, once the work that is queued has finished."""
        array = np.empty(shape, np.float32)
        self.download_into(array, source)
        self.synchronize()
        return array

    def download_into(self, array: NDArray[Any], source: int) -> None:
        """Queue a copy to the host. Unless `array` is in pinned memory, this waits for the copy."""
        if array.size:
            call(cu.cuMemcpyDtoHAsync, array, source, array.nbytes, self.stream)

    def fill(self, target: int, byte: int, size: int) -> None:
        call(cu.cuMemsetD8Async, target, byte, size, self.stream)

    def synchronize(self) -> None:
        call(cu.cuStreamSynchronize, self.stream)

    def restore_fast_launches(self) -> None:
        """Make and destroy a second context, if there is memory for it.

        After loading plans or using many streams, each kernel can take 0.35 us longer. That lasts
        until the GPU sets up another context.
        """
        ours = int(call(cu.cuCtxGetCurrent))
        try:
            cu.cuCtxCreate(None, 0, self.handle)
        finally:  # Ctrl-C would lose the call's result, so we ask for the current context.
            current = call(cu.cuCtxGetCurrent)
            if int(current) != ours:
                cu.cuCtxDestroy(current)


@cache
def _function_holding_gil(name: str, handles: int) -> Callable[..., int]:
    address, _ = call(cu.cuGetProcAddress, name.encode(), 1000 * MIN_CUDA, 0)
    return ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * handles)(int(address))


def _error(function: str, status: int) -> DeviceError:
    kind = OutOfMemory if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    return kind(f"{function} failed with {cu.CUresult(status).name}. Run `trtgen doctor`.")
