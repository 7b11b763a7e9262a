"""Where a token's time goes, from the SQLite export of an nsys report."""

import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from rich.console import RenderableType
from rich.table import Table

from trtgen.errors import TrtgenError
from trtgen.reporting import NVTX_DOMAIN

TOP_KERNELS = 12
ALLOCATION = re.compile(r"Alloc|Malloc|Free|MemCreate|Instantiate|ModuleLoad|LibraryLoad")
SYNCHRONOUS_COPY = re.compile(r"Mem(cpy|set)(?!.*Async)")

# Event type 75 names a domain, and 59 is a range.
RANGES = """
    SELECT coalesce(e.text, s.value), e.end - e.start
    FROM NVTX_EVENTS e LEFT JOIN StringIds s ON s.id = e.textId
    WHERE e.eventType = 59 AND e.end IS NOT NULL AND e.domainId IN (
        SELECT domainId FROM NVTX_EVENTS d LEFT JOIN StringIds n ON n.id = d.textId
        WHERE d.eventType = 75 AND coalesce(d.text, n.value) = ?)
"""
KERNELS = """
    SELECT s.value, k.start, k.end FROM CUPTI_ACTIVITY_KIND_KERNEL k
    JOIN StringIds s ON s.id = k.shortName ORDER BY k.start
"""
CALLS = "SELECT s.value FROM CUPTI_ACTIVITY_KIND_RUNTIME r JOIN StringIds s ON s.id = r.nameId"

Kernel = tuple[str, int, int]  # its name, start and end in nanoseconds


@dataclass(frozen=True)
class Timeline:
    """Times are in microseconds."""

    ranges: dict[str, list[float]]  # on the host
    kernels: dict[str, list[float]]  # in the decode steps
    steps: list[float]  # from the end of one decode step to the end of the next
    idle: list[float]  # before each of them
    allocations: Counter[str]
    synchronous_copies: Counter[str]

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        steps = len(self.steps)
        busy = sum(map(sum, self.kernels.values())) / steps
        launches = sum(map(len, self.kernels.values())) / steps
        yield f"{steps} decode steps: {_spread(self.steps)}"
        yield f"In each, {launches:.0f} kernels run for {busy:.1f} us."
        yield f"GPU idle between steps: {_spread(self.idle)}"
        for title, calls in (
            ("Allocations", self.allocations),
            ("Synchronous copies", self.synchronous_copies),
        ):
            yield f"{title}: {', '.join(f'{n} x {name}' for name, n in calls.items()) or 'none'}"

        ranges = Table("NVTX range (host)", "count", "median us", "max us", box=None)
        for name, times in self.ranges.items():
            ranges.add_row(name, str(len(times)), f"{median(times):.1f}", f"{max(times):.1f}")
        kernels = Table("us/step", "share", "per step", "kernel", box=None)
        kernels.columns[-1].overflow = "fold"
        for name, times in sorted(self.kernels.items(), key=lambda k: -sum(k[1]))[:TOP_KERNELS]:
            each = sum(times) / steps
            kernels.add_row(f"{each:.1f}", f"{each / busy:.0%}", f"{len(times) / steps:.3g}", name)
        yield from ("", ranges, "", kernels)


def read_timeline(database: Path, new_tokens: int) -> Timeline:
    """For a report of one call that gave each of its prompts `new_tokens` tokens."""
    ranges, kernels = defaultdict(list), defaultdict(list)
    with closing(sqlite3.connect(database)) as connection:
        try:
            for name, duration in connection.execute(RANGES, [NVTX_DOMAIN]):
                ranges[name].append(duration / 1e3)
            steps = _decode_steps(connection.execute(KERNELS).fetchall(), new_tokens - 1)
            calls = [name for (name,) in connection.execute(CALLS)]
        except sqlite3.Error as error:
            raise TrtgenError(f"The report lacks a part ({error}). Try a newer nsys.") from error
    if len(steps) < 2:
        raise TrtgenError("The report holds no decode steps. Try a newer nsys.")
    for name, start, end in (kernel for step in steps[1:] for kernel in step):
        kernels[name.partition("_0x")[0]].append((end - start) / 1e3)  # without TensorRT's hash
    return Timeline(
        ranges=dict(ranges),
        kernels=dict(kernels),
        steps=[(after[-1][2] - before[-1][2]) / 1e3 for before, after in pairwise(steps)],
        idle=[(after[0][1] - before[-1][2]) / 1e3 for before, after in pairwise(steps)],
        allocations=Counter(filter(ALLOCATION.search, calls)),
        synchronous_copies=Counter(filter(SYNCHRONOUS_COPY.search, calls)),
    )


def _spread(times: list[float]) -> str:
    return f"median {median(times):.1f} us, max {max(times):.1f} us"


def _decode_steps(kernels: list[Kernel], count: int) -> list[list[Kernel]]:
    """Every step ends with the sampler. After its prompt, the last sequence takes `count` more.

    With speculation it may take fewer, but the first step is always a prompt's.
    """
    ends = [index + 1 for index, (name, _, _) in enumerate(kernels) if name == "sample"]
    return [kernels[start:end] for start, end in pairwise(ends)][-count:]
