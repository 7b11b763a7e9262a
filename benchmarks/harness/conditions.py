"""The hard conditions that a token stream meets in production."""

import ctypes
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trtgen import host

PERIOD = 100_000  # microseconds
KEPT_LIMITS = ("memory.max", "memory.high", "pids.max")
HOW_TO_GET_A_QUOTA = (
    "Run as root, or put the whole benchmark under a quota with `docker run --cpus {0:g}` or "
    "`systemd-run --user --scope -p CPUQuota={1:.0f}%`."
)


class Unavailable(Exception):
    """This machine cannot create the condition."""


@contextmanager
def cpu_quota(pid: int, cores: float) -> Iterator[None]:
    """Hold one of our children in a new cgroup, and then take it back and remove the cgroup."""
    if host.visible_cores() <= cores:
        raise Unavailable(f"A quota of {cores:g} cores needs a host with more cores than that.")
    with ExitStack() as undo:
        try:
            if (host.cpu_quota() or float("inf")) > cores:  # else we run under one already
                _enter_cgroup(pid, round(cores * PERIOD), undo)
        except OSError as error:
            advice = HOW_TO_GET_A_QUOTA.format(cores, 100 * cores)
            raise Unavailable(f"The quota cannot be set ({error}). {advice}") from error
        yield


def _enter_cgroup(pid: int, quota: int, undo: ExitStack) -> None:
    if (ours := host.cpu_cgroup()) is None or not (ours / "cgroup.procs").exists():
        raise OSError("this system shows no cgroups")
    parent, limits = ours, {"cpu.cfs_period_us": PERIOD, "cpu.cfs_quota_us": quota}
    if (ours / "cgroup.subtree_control").exists():  # version 2
        # The new cgroup must go where the CPU controller is passed down. It takes along the limits
        # of the cgroups that it is not below.
        limits = {"cpu.max": f"{quota} {PERIOD}"}
        while "cpu" not in (parent / "cgroup.subtree_control").read_text().split():
            for path in filter(Path.exists, (parent / name for name in KEPT_LIMITS)):
                if (limit := path.read_text().strip()) != "max":
                    limits[path.name] = min(int(limit), limits.get(path.name, int(limit)))
            parent = parent.parent
    (group := parent / f"trtgen-benchmark-{os.getpid()}").mkdir()
    undo.callback(group.rmdir)
    for name, limit in limits.items():
        (group / name).write_text(str(limit))
    (group / "cgroup.procs").write_text(str(pid))

    @undo.callback
    def leave() -> None:
        if (group / "cgroup.procs").read_text():  # unless it died
            (ours / "cgroup.procs").write_text(str(pid))


def throttled_periods() -> int:
    """How often a quota has frozen this process."""
    lines = (
        line
        for group in host.cpu_quotas()
        for line in (group / "cpu.stat").read_text().splitlines()
    )
    return sum(int(line.split()[1]) for line in lines if line.startswith("nr_throttled"))


@contextmanager
def busy_neighbours() -> Iterator[None]:
    """One spinning process for each core. Each ends by itself if the benchmark is killed."""
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    with ExitStack() as undo:
        for _ in range(host.visible_cores()):
            neighbour = subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE)
            undo.enter_context(neighbour)
            undo.callback(neighbour.kill)
            neighbour.stdout.readline()
        yield


@contextmanager
def computing_thread() -> Iterator[None]:
    """A thread of this process that runs Python without a break, and so always wants the GIL."""

    def compute() -> None:
        while not stopped.is_set():
            sum(n * n for n in range(1000))

    stopped, thread = threading.Event(), threading.Thread(target=compute)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def hold_the_gil(seconds: float) -> None:
    """No thread runs Python meanwhile, as in a long collection of garbage."""
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))


def garbage_maker() -> Callable[[], None]:
    """An application that leaves cycles behind for each token, some of them long-lived."""
    recent: deque[list[object]] = deque(maxlen=100_000)

    def make() -> None:
        for _ in range(100):
            recent.append(cycle := [])
            cycle.append(cycle)

    return make
