"""The hard conditions that a token stream meets in production."""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from trtgen import host

PERIOD = 100_000  # microseconds
HOW_TO_GET_A_QUOTA = (
    "Run as root, or put the whole benchmark under a quota with `docker run --cpus {0:g}` or "
    "`systemd-run --user --scope -p CPUQuota={1:.0f}%`."
)


class Unavailable(Exception):
    """This machine cannot create the condition."""


@contextmanager
def cpu_quota(pid: int, cores: float) -> Iterator[None]:
    """Hold a child in a new cgroup below ours, so that every limit on ours still applies to it."""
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
    (group := ours / f"trtgen-benchmark-{os.getpid()}").mkdir()
    undo.callback(group.rmdir)
    if (control := ours / "cgroup.subtree_control").exists():  # version 2
        if "cpu" not in control.read_text().split():
            # A cgroup that has processes can only pass the CPU controller on to threaded children.
            (group / "cgroup.type").write_text("threaded")
            control.write_text("+cpu")
            undo.callback(control.write_text, "-cpu")
        (group / "cpu.max").write_text(f"{quota} {PERIOD}")
    else:
        (group / "cpu.cfs_period_us").write_text(str(PERIOD))
        (group / "cpu.cfs_quota_us").write_text(str(quota))
    (group / "cgroup.procs").write_text(str(pid))

    @undo.callback
    def leave() -> None:
        if (group / ("cgroup.threads" if control.exists() else "tasks")).read_text():  # it lives
            (ours / "cgroup.procs").write_text(str(pid))


def throttled_periods() -> int | None:
    """How often the kernel has frozen this process's cgroup."""
    if (ours := host.cpu_cgroup()) is None or not (ours / "cpu.stat").exists():
        return None
    fields = dict(line.split() for line in (ours / "cpu.stat").read_text().splitlines())
    return int(fields.get("nr_throttled", 0))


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


def garbage_maker() -> Callable[[], None]:
    """An application that leaves cycles behind for each token, some of them long-lived."""
    recent: deque[list[object]] = deque(maxlen=100_000)

    def make() -> None:
        for _ in range(100):
            recent.append(cycle := [])
            cycle.append(cycle)

    return make
