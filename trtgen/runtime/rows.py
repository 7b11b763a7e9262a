"""Which slot's cache is in which of the device's rows.

The first rows run, without holes. The last is the entry for prompts. Rows that are free keep the
caches of finished requests, for prompts that start with the same tokens.
"""

from bisect import bisect_left
from itertools import chain

from trtgen.runtime.executor import Executor
from trtgen.runtime.request import Slot

SHORTEST_PREFIX = 32  # less would not save a chunk


class Rows:
    def __init__(self, executor: Executor, reuse: bool) -> None:
        self._executor, self._reuse = executor, reuse
        self.entry = executor.buckets.max_batch - 1
        self.running: list[Slot] = []
        self._kept: dict[Slot, int] = {}  # each with its row, the least recently used first

    @property
    def full(self) -> bool:
        return len(self.running) > self.entry

    def find_prefix(self, slot: Slot) -> int:
        """Set `slot.cached` to the most that it can take over, and return the row that has it."""
        source, longest = self.entry, SHORTEST_PREFIX - 1
        held = chain(((other, row) for row, other in enumerate(self.running)), self._kept.items())
        for other, row in held if self._reuse else ():
            start, end = other.last_chunk
            if other.valid_up_to != slot.valid_up_to or other.cached <= longest:
                continue
            if end == len(slot.tokens) and other.tokens[:end] == slot.tokens:
                slot.cached = start  # the same chunk gives the same rounding, and so the same text
                return row
            most = min(other.cached, len(other.tokens), len(slot.tokens) - 1)
            if (shared := _shared(slot.tokens, other.tokens, longest, most)) > longest:
                source, longest, slot.cached = row, shared, shared
        return source

    def enter(self, slot: Slot, source: int) -> None:
        """Start the entry with the prefix that `find_prefix` found."""
        if (used := self._kept_in(source)) and slot.cached:
            del self._kept[used]
            if slot.cached < min(used.cached, len(used.tokens)):  # else nothing is lost with it
                self._kept[used] = source
        self.vacate(self.entry, spared=source)
        self._executor.begin(len(slot.tokens), source, slot.cached)

    def run(self, slot: Slot) -> None:
        """Move the entry to the first free row, which must have been vacated."""
        if len(self.running) != self.entry:
            self._executor.move(self.entry, len(self.running), slot.cached)
        self.running.append(slot)

    def release(self) -> None:
        """Free the rows that need no more steps, and fill each hole with the last row."""
        for row in reversed(range(len(self.running))):
            if (slot := self.running[row]).spent:
                if self._reuse and slot.cached >= SHORTEST_PREFIX:
                    self._kept[slot] = row
                if row < (last := len(self.running) - 1):
                    self.vacate(row)
                    self._executor.move(last, row, self.running[last].cached)
                    self.running[row] = self.running[last]
                self.running.pop()

    def vacate(self, row: int, spared: int | None = None) -> None:
        """Save what `row` keeps in an empty row, or else in place of an older cache, if any."""
        if not (slot := self._kept_in(row)):
            return
        free = set(range(len(self.running), self.entry)) - {spared}
        empty = max(free.difference(self._kept.values()), default=None)
        if empty is None:
            oldest = next(other for other, at in self._kept.items() if at in free or at == row)
            empty = self._kept.pop(oldest)
        if empty != row:
            self._executor.move(row, empty, slot.cached)
            self._kept[slot] = empty

    def _kept_in(self, row: int) -> Slot | None:
        return next((slot for slot, at in self._kept.items() if at == row), None)


def _shared(ours: list[int], theirs: list[int], least: int, most: int) -> int:
    """The length of the common prefix, up to `most`, or 0 if it is no more than `least`."""
    if most <= least or ours[: least + 1] != theirs[: least + 1]:
        return 0
    return bisect_left(range(most), True, least, key=lambda n: ours[: n + 1] != theirs[: n + 1])
