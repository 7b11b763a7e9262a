"""Keeping the device at work while the host's Python is stalled.

The queue of steps is short, so that a new request has little to wait behind. Two things keep it
from running empty. The queue deepens when the loop wakes late, as when another thread holds the
GIL. And a background thread drives the loop when no caller does, as with a slow reader.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from time import perf_counter

# The length of the queue, in seconds of the device's work.
MIN_QUEUE_SECONDS = 0.002
MAX_QUEUE_SECONDS = 0.25
HALF_LIFE = 0.25  # The seconds in which a deepened queue shrinks to half its length.
CLOCK_MONOTONIC = 1


class Lateness:
    """Remembers how late the host has been recently, which sets the length of the queue."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._noted_at = 0.0

    def note(self, seconds: float) -> None:
        self._seconds = max(seconds, self._faded())
        self._noted_at = perf_counter()

    @property
    def queue_seconds(self) -> float:
        return min(max(3 * self._faded(), MIN_QUEUE_SECONDS), MAX_QUEUE_SECONDS)

    def _faded(self) -> float:
        return float(self._seconds * 0.5 ** ((perf_counter() - self._noted_at) / HALF_LIFE))


class Alarm:
    """Calls `ring(seconds_late)` in a thread of its own, unless the alarm is set again in time.

    It uses Linux's timerfd, because a Python timer would take the GIL each time that it is set.
    """

    def __init__(self, ring: Callable[[float], None]) -> None:
        self._libc = ctypes.PyDLL(None)  # Calls through PyDLL keep the GIL.
        self._timer = self._libc.timerfd_create(CLOCK_MONOTONIC, os.O_CLOEXEC)
        self._setting = (ctypes.c_long * 4)()  # A struct itimerspec, whose interval stays zero.
        self._due_at = 0.0
        self._closed = False
        threading.Thread(target=self._run, args=[ring], name="trtgen", daemon=True).start()

    def set(self, seconds: float) -> None:
        self._due_at = perf_counter() + seconds
        self._setting[2], self._setting[3] = divmod(int(seconds * 1e9), 10**9)
        self._libc.timerfd_settime(self._timer, 0, self._setting, None)

    def clear(self) -> None:
        self.set(3600)

    @property
    def is_due(self) -> bool:
        return perf_counter() >= self._due_at

    def close(self) -> None:
        self._closed = True
        self.set(1e-6)

    def _run(self, ring: Callable[[float], None]) -> None:
        idle_since = 0.0
        while os.read(self._timer, 8) and not self._closed:
            seconds_late = perf_counter() - max(self._due_at, idle_since)
            if seconds_late > 0:  # Otherwise the alarm has been set again meanwhile.
                ring(seconds_late)
            idle_since = perf_counter()
        os.close(self._timer)
