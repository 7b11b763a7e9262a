"""Keeping the device at work while the host's Python is held up.

The queue of steps is short, so that a new request has little to wait behind. Three things make up
for that. It deepens when the loop wakes late, as beside a thread that computes. A thread steps in
when nobody drives the loop, as with a slow reader. And it is filled before a full collection of
garbage, which stops all threads.
"""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter

SHORTEST_QUEUE, LONGEST_QUEUE = 0.002, 0.25  # in seconds of the device's work
HALF_LIFE = 0.25  # seconds in which a deepened queue gets half as long again
NEARLY_DUE = 100  # new objects, which is more than a step of a few sequences makes
SECONDS_PER_BLOCK = 100e-9  # of a full collection, by Python's allocated blocks, until one is timed


class Lateness:
    """How late the host has been recently."""

    def __init__(self) -> None:
        self._seconds = self._noted = 0.0

    def note(self, seconds: float) -> None:
        self._seconds, self._noted = max(seconds, self._faded()), perf_counter()

    @property
    def queue_seconds(self) -> float:
        return min(max(3 * self._faded(), SHORTEST_QUEUE), LONGEST_QUEUE)

    def _faded(self) -> float:
        return float(self._seconds * 0.5 ** ((perf_counter() - self._noted) / HALF_LIFE))


class Alarm:
    """Calls `ring(seconds late)` in a thread of its own, unless it is set again in time.

    The timer is Linux's, as any of Python's would take the GIL to learn that it was set again.
    """

    def __init__(self, ring: Callable[[float], None]) -> None:
        self._libc = ctypes.PyDLL(None)
        self._timer = self._libc.timerfd_create(1, os.O_CLOEXEC)  # on the monotonic clock
        self._setting = (ctypes.c_long * 4)()  # an interval of none, seconds and nanoseconds
        self._due, self._closed = 0.0, False
        threading.Thread(target=self._run, args=[ring], name="trtgen", daemon=True).start()

    def set(self, seconds: float) -> None:
        self._due = perf_counter() + seconds
        self._setting[2], self._setting[3] = divmod(int(seconds * 1e9), 10**9)
        self._libc.timerfd_settime(self._timer, 0, self._setting, None)

    def clear(self) -> None:
        self.set(3600)

    @property
    def is_past(self) -> bool:
        return perf_counter() >= self._due

    def close(self) -> None:
        self._closed = True
        self.set(1e-6)

    def _run(self, ring: Callable[[float], None]) -> None:
        since = 0.0
        while os.read(self._timer, 8) and not self._closed:
            if (late := perf_counter() - max(self._due, since)) > 0:  # else it has been set again
                ring(late)
            since = perf_counter()
        os.close(self._timer)


class BeforeCollections:
    """Calls `prepare(seconds)` before a full collection, with more than that should take."""

    def __init__(self, prepare: Callable[[float], None]) -> None:
        self._prepare, self._watching = prepare, False
        self._rate, self._blocks, self._started = SECONDS_PER_BLOCK, 0, 0.0

    def watch(self, wanted: bool) -> None:
        """Only while it matters, as Python drops a Ctrl-C that falls into such a callback."""
        if wanted != self._watching:
            self._watching = wanted
            others = [callback for callback in gc.callbacks if callback is not self]
            gc.callbacks[:] = [*others, self] if wanted else others

    def hasten(self) -> None:
        """Set off a collection that is nearly due, before work in which we could not prepare."""
        if self._watching and 0 <= (left := gc.get_threshold()[0] - gc.get_count()[0]) < NEARLY_DUE:
            # Sets, as the collector does not count a list that Python reuses.
            _: list[set[None]] = [set() for _ in range(left + 1)]

    def __call__(self, phase: str, details: dict[str, int]) -> None:
        if details["generation"] < 2:
            return
        if phase == "start":
            self._blocks = sys.getallocatedblocks()
            self._prepare(min(2 * self._rate * self._blocks, LONGEST_QUEUE))
            self._started = perf_counter()
        elif self._blocks:
            self._rate = (perf_counter() - self._started) / self._blocks

    def close(self) -> None:
        self.watch(False)
