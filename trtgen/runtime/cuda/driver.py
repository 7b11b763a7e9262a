"""The CUDA driver, with errors as exceptions and resources that free themselves."""

import ctypes
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import DTypeLike, NDArray

from trtgen.errors import DeviceError, TrtgenError

MIN_CUDA = 13


class OutOfMemory(DeviceError):
    pass


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a driver function and return its result, without the status in front."""
    status, *results = function(*arguments)
    if status:
        kind = OutOfMemory if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"{function.__name__} failed with {status.name}. Run `trtgen doctor`.")
    return results[0] if len(results) == 1 else results


def has_happened(event: Any) -> bool:
    """True also after an error, which the next wait for the event then raises."""
    return bool(cu.cuEventQuery(event)[0] != cu.CUresult.CUDA_ERROR_NOT_READY)


def cuda_version() -> tuple[int, int]:
    """The latest that the driver supports."""
    return divmod(int(call(cu.cuDriverGetVersion)) // 10, 100)


def device_count() -> int:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:  # there is no driver library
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

    def __init__(self, ordinal: int) -> None:
        self._device = device = call(cu.cuDeviceGet, ordinal)
        self.name: str = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        self.uuid = f"GPU-{uuid.UUID(bytes=bytes(call(cu.cuDeviceGetUuid, device).bytes))}"
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.l2_bytes = self._attribute("L2_CACHE_SIZE")
        self.largest_hint = self._attribute("MAX_ACCESS_POLICY_WINDOW_SIZE")  # 0 before Ampere
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self._context = call(cu.cuDevicePrimaryCtxRetain, device)
        self._cleanup = ExitStack()
        self.on_close = self._cleanup.callback
        with self:
            self.stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.on_close(cu.cuStreamDestroy, self.stream)
            self._laps = [self.event(timed=True) for _ in range(3)]

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self._context)

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    def close(self) -> None:
        with self:
            cu.cuStreamSynchronize(self.stream)
            self._cleanup.close()
        cu.cuDevicePrimaryCtxRelease(self._device)

    def free_bytes(self) -> int:
        return int(call(cu.cuMemGetInfo)[0])

    def zeros(self, size: int) -> int:
        address = call(cu.cuMemAlloc, max(size, 1))
        self.on_close(cu.cuMemFree, address)
        call(cu.cuMemsetD8Async, address, 0, size, self.stream)
        return int(address)

    def uploaded(self, array: NDArray[Any]) -> int:
        self.upload(address := self.zeros(array.nbytes), array)
        return address

    def pinned(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """Host memory that the GPU can reach at the same address."""
        size = count * np.dtype(dtype).itemsize
        address = call(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_DEVICEMAP)
        self.on_close(cu.cuMemFreeHost, address)
        ctypes.memset(int(address), 0, size)
        return np.frombuffer(memoryview((ctypes.c_char * size).from_address(int(address))), dtype)

    def event(self, *, blocking: bool = False, timed: bool = False) -> Any:
        sleeping = cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC if blocking else 0
        untimed = 0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        event = call(cu.cuEventCreate, sleeping | untimed)
        self.on_close(cu.cuEventDestroy, event)
        return event

    def upload(self, target: int, array: NDArray[Any], size: int | None = None) -> None:
        """Queue a copy. Unless `array` is pinned, the driver first copies it aside."""
        call(cu.cuMemcpyHtoDAsync, target, array, size or array.nbytes, self.stream)

    def download(self, array: NDArray[Any], source: int) -> None:
        call(cu.cuMemcpyDtoHAsync, array, source, array.nbytes, self.stream)
        self.synchronize()

    def copy(self, target: int, source: int, size: int) -> None:
        call(cu.cuMemcpyDtoDAsync, target, source, size, self.stream)

    def fill(self, target: int, value: int, words: int = 1) -> None:
        call(cu.cuMemsetD32Async, target, value, words, self.stream)

    def synchronize(self) -> None:
        call(cu.cuStreamSynchronize, self.stream)

    def seconds(self, enqueue: Callable[[], None]) -> float:
        """The quicker of two runs, on the GPU's clock, which leaves out most waits for a turn."""
        for lap in self._laps:
            enqueue()
            call(cu.cuEventRecord, lap, self.stream)
        self.synchronize()
        return min(float(call(cu.cuEventElapsedTime, *two)) for two in pairwise(self._laps)) / 1e3

    def restore_fast_launches(self) -> None:
        """After loading plans or using many streams, each kernel can take 0.35 us longer.

        That lasts until the GPU sets up another context, so we make one, if there is memory for it.
        """
        ours = int(call(cu.cuCtxGetCurrent))
        try:
            cu.cuCtxCreate(None, 0, self._device)
        finally:  # Ctrl-C would lose the result
            if int(made := call(cu.cuCtxGetCurrent)) != ours:
                cu.cuCtxDestroy(made)

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self._device))
