"""What the benchmarks run on, and how much of its memory a process takes."""

import os
import platform
import shutil
import subprocess
import threading
from contextlib import closing, suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import psutil

from trtgen import host
from trtgen.backends import tensorrt
from trtgen.executor.devices import choose_gpu

MIB = 2**20


def describe_machine(device: str) -> dict[str, Any]:
    machine = {"device": "CPU", "cores": host.visible_cores(), "Python": platform.python_version()}
    if (ordinal := choose_gpu(device)) is not None:
        from trtgen.executor.cuda.driver import Gpu, cuda_version

        with closing(Gpu(ordinal)) as gpu:
            machine |= {"device": gpu.name, "CUDA": "{}.{}".format(*cuda_version())}
        machine |= dict([tensorrt.version().split()])
    return machine | {name: version(name) for name in ("torch", "transformers")}


def restore_fast_launches(device: str) -> None:
    """trtgen does this for itself after loading, so the peers get it before they are timed."""
    if (ordinal := choose_gpu(device)) is not None:
        lasting_gpu(ordinal).restore_fast_launches()


@cache
def lasting_gpu(ordinal: int) -> Any:
    from trtgen.executor.cuda.driver import Gpu

    return Gpu(ordinal)


def gpu_mib(pid: int | None = None) -> int | None:
    """The GPU memory that a process holds, by default this one."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout
    used = dict(line.split(", ") for line in listed.splitlines() if ", " in line)
    return int(size) if (size := used.get(str(pid or os.getpid()), "")).isdecimal() else None


class HostPeak:
    """Watches a process and its children together. The children's libraries count once."""

    def __init__(self, pid: int) -> None:
        self._process, self._mib, self._stopped = psutil.Process(pid), 0.0, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> float:
        self._stopped.set()
        return self._mib

    def _watch(self) -> None:
        while not self._stopped.wait(0.25):
            with suppress(psutil.Error):
                parent, children = self._process.memory_info(), []
                for child in self._process.children(recursive=True):
                    with suppress(psutil.Error):
                        children.append(child.memory_info())
                libraries = max((child.shared for child in children), default=0)
                total = parent.rss + libraries + sum(each.rss - each.shared for each in children)
                self._mib = max(self._mib, total / MIB)
