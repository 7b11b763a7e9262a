"""The hard conditions that a token stream meets in production."""

import ctypes
import math
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trtgen import host

from harness import Row

PERIOD_MICROSECONDS = 100_000
KEPT_LIMITS = ("memory.max", "memory.high", "pids.max")
HOW_TO_GET_A_QUOTA = (
    "Run as root, or put the whole benchmark under a quota with `docker run --cpus {0:g}` or "
    "`systemd-run --user --scope -p CPUQuota={1:.0f}%`."
)


class Unavailable(Exception):
    """This machine cannot create the condition."""


@contextmanager
def cpu_quota(pid: int, cores: float) -> Iterator[None]:
    """Move a child process into a new cgroup with a CPU quota, and undo that afterwards."""
    if host.visible_cores() <= cores:
        raise Unavailable(f"A quota of {cores:g} cores needs a host with more cores than that.")
    with ExitStack() as undo:
        try:
            is_limited_already = (host.cpu_quota() or math.inf) <= cores
            if not is_limited_already:
                _enter_cgroup(pid, round(cores * PERIOD_MICROSECONDS), undo)
        except OSError as error:
            advice = HOW_TO_GET_A_QUOTA.format(cores, 100 * cores)
            raise Unavailable(f"The quota cannot be set ({error}). {advice}") from error
        yield


def _enter_cgroup(pid: int, quota_microseconds: int, undo: ExitStack) -> None:
    current = host.cpu_cgroup()
    if current is None or not (current / "cgroup.procs").exists():
        raise OSError("this system shows no cgroups")
    if (current / "cgroup.subtree_control").exists():  # Only cgroups v2 have this file.
        parent, limits = _parent_with_cpu_controller(current)
        limits["cpu.max"] = f"{quota_microseconds} {PERIOD_MICROSECONDS}"
    else:
        parent = current
        limits = {"cpu.cfs_period_us": PERIOD_MICROSECONDS, "cpu.cfs_quota_us": quota_microseconds}

    group = parent / f"trtgen-benchmark-{os.getpid()}"
    group.mkdir()
    undo.callback(group.rmdir)
    for name, limit in limits.items():
        (group / name).write_text(str(limit))
    (group / "cgroup.procs").write_text(str(pid))

    @undo.callback
    def leave() -> None:
        if (group / "cgroup.procs").read_text():  # It is empty if the process has died.
            (current / "cgroup.procs").write_text(str(pid))


def _parent_with_cpu_controller(group: Path) -> tuple[Path, Row]:
    """Find the nearest cgroup whose children can have a CPU quota.

    Also return the limits of the cgroups on the way there, which a new child must not escape.
    """
    limits: Row = {}
    while "cpu" not in (group / "cgroup.subtree_control").read_text().split():
        for name in KEPT_LIMITS:
            limit = (group / name).read_text().strip() if (group / name).exists() else "max"
            if limit != "max":
                limits[name] = min(int(limit), limits.get(name, math.inf))
        group = group.parent
    return group, limits


def throttled_periods() -> int:
    """Count the times that a CPU quota has frozen this process."""
    total = 0
    for group in host.cpu_quotas():
        statistics = dict(map(str.split, (group / "cpu.stat").read_text().splitlines()))
        total += int(statistics.get("nr_throttled", 0))
    return total


@contextmanager
def busy_neighbours() -> Iterator[None]:
    """Run one spinning process for each core. Each ends by itself if the benchmark is killed."""
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    with ExitStack() as undo:
        for _ in range(host.visible_cores()):
            neighbour = subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE)
            undo.enter_context(neighbour)
            undo.callback(neighbour.kill)
            neighbour.stdout.readline()  # It prints a line when it begins to spin.
        yield


@contextmanager
def computing_thread() -> Iterator[None]:
    """Run Python without a break in another thread, which therefore always wants the GIL."""
    stopped = threading.Event()

    def compute() -> None:
        while not stopped.is_set():
            sum(n * n for n in range(1000))

    thread = threading.Thread(target=compute)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def hold_the_gil(seconds: float) -> None:
    """Sleep without releasing the GIL, which stalls other threads as a garbage collection does."""
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))


def garbage_maker() -> Callable[[], None]:
    """Return a function that leaves 100 reference cycles behind, which live for 1,000 calls."""
    recent: deque[list[object]] = deque(maxlen=100_000)

    def make_garbage() -> None:
        for _ in range(100):
            cycle: list[object] = []
            cycle.append(cycle)
            recent.append(cycle)

    return make_garbage
