"""How much CPU and memory this process may really use, and where it keeps its files."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# The files that hold a CPU quota and its period, in cgroups v2 and in v1.
QUOTA_FILES = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]


def default_root() -> Path:
    """Return the folder that holds the engines which are given no folder of their own."""
    checkout = Path(__file__).parents[1]
    if named := os.environ.get("TRTGEN_ENGINES"):
        return Path(named).expanduser()
    if (checkout / "pyproject.toml").exists() and (checkout / "engines").is_dir():
        return checkout / "engines"
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "trtgen"


def visible_cores() -> int:
    """Return the number of cores by which libraries size their thread pools."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def threads() -> int:
    """Return the size for a pool of computing threads: OMP_NUM_THREADS, or the usable cores."""
    named = os.environ.get("OMP_NUM_THREADS", "")
    if named.isdecimal() and int(named):
        return int(named)
    cores = min(visible_cores(), psutil.cpu_count(logical=False) or visible_cores())
    return max(1, int(min(cores, cpu_quota() or cores)))


def free_memory() -> int:
    """Return the bytes of host memory that are free, within a container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    cgroup = cpu_cgroup() or CGROUPS
    with suppress(OSError, ValueError):  # There is no such file, or it says "max".
        limit = int((cgroup / "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def cpu_cgroup() -> Path | None:
    """Return the folder of the cgroup that controls this process's CPU time."""
    if not MEMBERSHIP.exists():
        return None
    paths: dict[str, str] = {}
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path.removeprefix("/"))
    if "cpu" in paths:  # cgroups v1 has a tree for each controller, and v2 one without a name.
        return CGROUPS / "cpu" / paths["cpu"]
    return CGROUPS / paths.get("", "")


def cpu_quota() -> float | None:
    """Return the tightest CPU quota on this process, in cores."""
    return min(cpu_quotas().values(), default=None)


def cpu_quotas() -> dict[Path, float]:
    """Return the CPU quota, in cores, of this process's cgroup and of each one above it."""
    cgroup = cpu_cgroup()
    if cgroup is None:
        return {}
    quotas = {}
    for folder in (cgroup, *cgroup.parents):
        for names in QUOTA_FILES:
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    quotas[folder] = int(quota) / int(period)
    return quotas
