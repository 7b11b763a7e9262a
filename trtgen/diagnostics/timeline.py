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
from typing import NamedTuple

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


class Kernel(NamedTuple):
    """One launch of a kernel. Its times are in nanoseconds."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Timeline:
    """The durations in a report, in microseconds."""

    ranges: dict[str, list[float]]  # The durations of each NVTX range on the host.
    kernels: dict[str, list[float]]  # The durations of each kernel in the decode steps.
    steps: list[float]  # The times from the end of one decode step to the end of the next.
    idle: list[float]  # The GPU's idle time before each of those steps.
    allocations: Counter[str]
    synchronous_copies: Counter[str]

    @property
    def busy(self) -> float:
        """The mean time for which kernels run in a step."""
        return sum(map(sum, self.kernels.values())) / len(self.steps)

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        launches_per_step = sum(map(len, self.kernels.values())) / len(self.steps)
        yield f"{len(self.steps)} decode steps: {_median_and_max(self.steps)}"
        yield f"In each, {launches_per_step:.0f} kernels run for {self.busy:.1f} us."
        yield f"GPU idle between steps: {_median_and_max(self.idle)}"
        yield f"Allocations: {_counted(self.allocations)}"
        yield f"Synchronous copies: {_counted(self.synchronous_copies)}"
        yield from ("", self._range_table(), "", self._kernel_table())

    def _range_table(self) -> Table:
        table = Table("NVTX range (host)", "count", "median us", "max us", box=None)
        for name, times in self.ranges.items():
            table.add_row(name, str(len(times)), f"{median(times):.1f}", f"{max(times):.1f}")
        return table

    def _kernel_table(self) -> Table:
        table = Table("us/step", "share", "per step", "kernel", box=None)
        table.columns[-1].overflow = "fold"
        slowest_first = sorted(self.kernels, key=lambda name: -sum(self.kernels[name]))
        for name in slowest_first[:TOP_KERNELS]:
            time_per_step = sum(self.kernels[name]) / len(self.steps)
            launches_per_step = len(self.kernels[name]) / len(self.steps)
            share = time_per_step / self.busy
            table.add_row(f"{time_per_step:.1f}", f"{share:.0%}", f"{launches_per_step:.3g}", name)
        return table


def read_timeline(database: Path, new_tokens: int) -> Timeline:
    """Read the report of one `generate` call that gave each of its prompts `new_tokens` tokens."""
    with closing(sqlite3.connect(database)) as connection:
        try:
            range_rows = connection.execute(RANGES, [NVTX_DOMAIN]).fetchall()
            launches = [Kernel(*row) for row in connection.execute(KERNELS)]
            api_calls = [name for (name,) in connection.execute(CALLS)]
        except sqlite3.Error as error:
            raise TrtgenError(f"The report lacks a part ({error}). Try a newer nsys.") from error
    steps = _decode_steps(launches, num_steps=new_tokens - 1)
    if len(steps) < 2:
        raise TrtgenError("The report holds no decode steps. Try a newer nsys.")

    ranges = defaultdict(list)
    for name, duration in range_rows:
        ranges[name].append(duration / 1e3)
    kernels = defaultdict(list)
    for step in steps[1:]:  # The first step only marks when the second could start.
        for kernel in step:
            name = kernel.name.partition("_0x")[0]  # TensorRT appends a hash.
            kernels[name].append((kernel.end - kernel.start) / 1e3)
    return Timeline(
        ranges=dict(ranges),
        kernels=dict(kernels),
        steps=[(step[-1].end - previous[-1].end) / 1e3 for previous, step in pairwise(steps)],
        idle=[(step[0].start - previous[-1].end) / 1e3 for previous, step in pairwise(steps)],
        allocations=Counter(filter(ALLOCATION.search, api_calls)),
        synchronous_copies=Counter(filter(SYNCHRONOUS_COPY.search, api_calls)),
    )


def _decode_steps(kernels: list[Kernel], num_steps: int) -> list[list[Kernel]]:
    """Cut the kernels into steps, which end with the sampler, and return the last `num_steps`.

    With speculation there may be fewer. The very first step is always a prefill, and is left out.
    """
    ends = [index + 1 for index, kernel in enumerate(kernels) if kernel.name == "sample"]
    return [kernels[start:end] for start, end in pairwise(ends)][-num_steps:]


def _median_and_max(times: list[float]) -> str:
    return f"median {median(times):.1f} us, max {max(times):.1f} us"


def _counted(calls: Counter[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in calls.items()) or "none"
