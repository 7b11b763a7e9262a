"""The machine that the benchmarks run on."""

import platform
import time
from contextlib import closing
from functools import cache
from importlib.metadata import version
from itertools import pairwise
from typing import TYPE_CHECKING

import psutil

from trtgen import host
from trtgen.backends import tensorrt
from trtgen.executor.devices import choose_gpu

from harness import Row

if TYPE_CHECKING:
    from trtgen.executor.cuda.driver import Gpu


def describe_machine(device: str) -> Row:
    machine = {"device": "CPU", "cores": host.visible_cores(), "Python": platform.python_version()}
    ordinal = choose_gpu(device)
    if ordinal is not None:
        from trtgen.executor.cuda.driver import Gpu, cuda_version

        with closing(Gpu(ordinal)) as gpu:
            machine["device"] = gpu.target.name
            machine["CUDA"] = "{}.{}".format(*cuda_version())
        library, library_version = tensorrt.version().split()
        machine[library] = library_version
    return machine | {name: version(name) for name in ("torch", "transformers")}


def restore_fast_launches(device: str) -> None:
    """Undo the slower kernel launches that a load can leave behind on the whole GPU.

    trtgen does this for itself as it loads, so its peers get the same before they are timed.
    """
    if gpu := _open_gpu(device):
        with gpu:
            gpu.restore_fast_launches()


def free_bytes(device: str) -> int:
    if gpu := _open_gpu(device):
        with gpu:
            return gpu.free_bytes()
    return psutil.virtual_memory().available


@cache
def bandwidth(device: str) -> float:
    """Return the bytes that a large copy reads and writes in a second, for a step's floor."""
    import torch

    num_bytes = 2**29 if device == "cuda" else 2**25
    num_copies = 20 if device == "cuda" else 3
    source, target = torch.randint(256, (2, num_bytes), dtype=torch.uint8, device=device)
    times = []
    for _ in range(4):
        for _ in range(num_copies):
            target.copy_(source)
        target[0].item()  # This waits for the device.
        times.append(time.perf_counter())
    del source, target
    torch.cuda.empty_cache()
    return 2 * num_bytes * num_copies / min(end - start for start, end in pairwise(times))


@cache
def _open_gpu(device: str) -> "Gpu | None":
    ordinal = choose_gpu(device)
    if ordinal is None:
        return None
    from trtgen.executor.cuda.driver import Gpu

    return Gpu(ordinal)
