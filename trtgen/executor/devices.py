"""Resolving the setting `device` to a GPU or to the CPU."""

import importlib.util
import re

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.reporting import log

MIN_CAPABILITY = 80  # trtgen needs a GPU of compute capability 8.0 (Ampere) or later.


def gpu_count() -> int:
    """Count the GPUs. Without a driver there are none, but a broken driver raises an error."""
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return 0
    from trtgen.executor.cuda.driver import device_count

    return device_count()


def choose_gpu(device: str) -> int | None:
    """Return the ordinal of the GPU that `device` names, or None for the CPU."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ArgumentError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}.')
    if device == "cpu":
        return None
    ordinal = int(device.partition(":")[2] or 0)
    num_gpus = gpu_count()
    if ordinal < num_gpus:
        return ordinal
    if device != "auto":
        raise TrtgenError(
            f"There is no {device}: the NVIDIA driver shows {num_gpus} GPUs, or is not installed. "
            'Run `trtgen doctor`, or use device="cpu".'
        )
    log.warning("No NVIDIA GPU was found, so trtgen runs on the CPU, which is much slower.")
    return None
