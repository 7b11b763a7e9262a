"""Which device a name stands for."""

import importlib.util
import re

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.reporting import log

MIN_CAPABILITY = 80


def gpu_count() -> int:
    """Zero without a driver or a GPU. A driver that is there and broken is an error."""
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return 0
    from trtgen.executor.cuda.driver import device_count

    return device_count()


def choose_gpu(device: str) -> int | None:
    """The number of the GPU that `device` names, or None for the CPU."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ArgumentError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}.')
    if device == "cpu":
        return None
    ordinal, count = int(device.partition(":")[2] or 0), gpu_count()
    if ordinal < count:
        return ordinal
    if device != "auto":
        raise TrtgenError(
            f"There is no {device}: the NVIDIA driver shows {count} GPUs, or is not installed. "
            'Run `trtgen doctor`, or use device="cpu".'
        )
    log.warning("No NVIDIA GPU was found, so trtgen runs on the CPU, which is much slower.")
    return None
