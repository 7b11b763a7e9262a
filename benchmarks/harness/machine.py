"""What the benchmarks run on, and how much of its memory a process takes."""

import platform
import shutil
import subprocess
import threading
import time
from contextlib import closing, suppress
from functools import cache
from importlib.metadata import version
from itertools import pairwise
from typing import Any, Self

import psutil

from trtgen import host
from trtgen.backends import tensorrt
from trtgen.executor.devices import choose_gpu

from harness.worker import process_tree

MIB = 2**20


def describe_machine(device: str) -> dict[str, Any]:
    machine = {"device": "CPU", "cores": host.visible_cores(), "Python": platform.python_version()}
    if (ordinal := choose_gpu(device)) is not None:
        from trtgen.executor.cuda.driver import Gpu, cuda_version

        with closing(Gpu(ordinal)) as gpu:
            machine |= {"device": gpu.target.name, "CUDA": "{}.{}".format(*cuda_version())}
        machine |= dict([tensorrt.version().split()])
    return machine | {name: version(name) for name in ("torch", "transformers")}


def restore_fast_launches(device: str) -> None:
    """trtgen does this for itself after loading, so the peers get it before they are timed."""
    if (ordinal := choose_gpu(device)) is not None:
        with (gpu := _lasting_gpu(ordinal)):
            gpu.restore_fast_launches()


def free_bytes(device: str) -> int:
    if (ordinal := choose_gpu(device)) is None:
        return psutil.virtual_memory().available
    with (gpu := _lasting_gpu(ordinal)):
        return gpu.free_bytes()


@cache
def bandwidth(device: str) -> float:
    """The bytes that a large copy reads and writes in a second. It gives a step's floor."""
    import torch

    size, copies = (2**29, 20) if device == "cuda" else (2**25, 3)
    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=device)
    times = []
    for _ in range(4):
        for _ in range(copies):
            target.copy_(source)
        target[0].item()  # waits for the device
        times.append(time.perf_counter())
    del source, target
    torch.cuda.empty_cache()
    return 2 * size * copies / min(b - a for a, b in pairwise(times))


@cache
def _lasting_gpu(ordinal: int) -> Any:
    from trtgen.executor.cuda.driver import Gpu

    return Gpu(ordinal)


def gpu_mib(pid: int) -> int | None:
    """The GPU memory that a process and its children hold."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout
    used = dict(line.split(", ") for line in listed.splitlines() if ", " in line)
    sizes = (used.get(str(process.pid), "") for process in process_tree(pid))
    return sum(int(size) for size in sizes if size.isdecimal()) or None


def host_mib(pid: int) -> float:
    """The memory of a process and its children together. The children's libraries count once."""
    sizes = []
    for process in process_tree(pid):
        with suppress(psutil.Error):
            sizes.append(process.memory_info())
    libraries = max((child.shared for child in sizes[1:]), default=0)
    return (sum(each.rss for each in sizes) - sum(c.shared for c in sizes[1:]) + libraries) / MIB


class HostPeak:
    """Watches `host_mib` while it is entered."""

    def __init__(self, pid: int) -> None:
        self._pid, self.mib, self._stopped = pid, 0.0, threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self.mib = max(self.mib, host_mib(self._pid))

    def _watch(self) -> None:
        while not self._stopped.wait(0.1):
            self.mib = max(host_mib(self._pid), self.mib)
