"""How much memory a process and its children hold, on the host and on the GPU."""

import re
import shutil
import subprocess
import threading
from contextlib import suppress
from typing import Self

import psutil

from harness.processes import process_tree

MIB = 2**20
SAMPLE_SECONDS = 0.1


def gpu_mib(pid: int) -> int | None:
    """Return the GPU memory, or None if nvidia-smi lists no processes, as in many containers."""
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    mib_by_pid = {int(p): int(mib) for p, mib in re.findall(r"(?m)^(\d+), (\d+) MiB", listing)}
    return sum(mib_by_pid.get(process.pid, 0) for process in process_tree(pid)) or None


def host_mib(pid: int) -> float:
    """Add up the resident memory. The libraries that the children share count only once."""
    usages = []
    for process in process_tree(pid):
        with suppress(psutil.Error):
            usages.append(process.memory_info())
    shared_by_child = [usage.shared for usage in usages[1:]]
    counted_again = sum(shared_by_child) - max(shared_by_child, default=0)
    return (sum(usage.rss for usage in usages) - counted_again) / MIB


class HostPeak:
    """Keeps the highest `host_mib` of a `with` block in `mib`."""

    def __init__(self, pid: int) -> None:
        self.mib = 0.0
        self._pid = pid
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._sample()

    def _watch(self) -> None:
        while not self._stopped.wait(SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        self.mib = max(host_mib(self._pid), self.mib)
