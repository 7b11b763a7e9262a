"""How much CPU and memory this process may really use, and where it keeps its files."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def default_root() -> Path:
    """Of the engines that are given no folder."""
    checkout = Path(__file__).parents[1]
    if named := os.environ.get("TRTGEN_ENGINES"):
        return Path(named).expanduser()
    if (checkout / "pyproject.toml").exists() and (checkout / "engines").is_dir():
        return checkout / "engines"
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "trtgen"


def visible_cores() -> int:
    """The number that thread pools size themselves by."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def threads() -> int:
    """For a pool that computes: one for each real core that we may use, or as for OpenMP's."""
    if (named := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(named):
        return int(named)
    cores = min(visible_cores(), psutil.cpu_count(logical=False) or visible_cores())
    return max(1, int(min(cores, cpu_quota() or cores)))


def free_memory() -> int:
    """Within a container's limit, too."""
    free, own = int(psutil.virtual_memory().available), cpu_cgroup()
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        limit = int(((own or CGROUPS) / "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def cpu_cgroup() -> Path | None:
    """The folder of the cgroup that controls this process's CPU time."""
    if not MEMBERSHIP.exists():
        return None
    lines = (line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines())
    paths = {name: path[1:] for _, names, path in lines for name in names.split(",")}
    return CGROUPS / "cpu" / paths["cpu"] if "cpu" in paths else CGROUPS / paths.get("", "")


def cpu_quota() -> float | None:
    """In cores: the tightest quota on this process."""
    return min(cpu_quotas().values(), default=None)


def cpu_quotas() -> dict[Path, float]:
    """The quotas on this process's cgroup and those above it."""
    quotas, own = {}, cpu_cgroup()
    for folder in [] if own is None else [own, *own.parents]:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    quotas[folder] = int(quota) / int(period)
    return quotas
