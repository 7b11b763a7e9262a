"""Sharing a scheduler between threads, without a thread of its own.

Whoever waits for a token drives the scheduler for everyone. A single stream therefore gets its
tokens with no hand-over between threads, and a reader that is slow or gone holds nobody up.
"""

import ctypes
import os
import threading
from collections.abc import Callable

from trtgen.errors import TrtgenError
from trtgen.runtime.scheduler import Scheduler


class Turns:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lock = threading.RLock()  # entered directly: its C code cannot be interrupted
        self._changed = threading.Condition(self._lock)
        self._driver: int | None = None
        self._turns = 0  # that have ended
        self.closed = self._freed = False
        self._process = os.getpid()

    def wait_until(self, ready: Callable[[], bool]) -> None:
        self._check_process()
        try:
            while not ready():
                if self._take_turn(ready):
                    self.check_open()
                    self._scheduler.advance()
                    self._end_turn()
        except BaseException:
            self._end_turn()
            raise

    def wait_for_a_step(self) -> None:
        before = self._turns
        self.wait_until(lambda: self._turns != before)

    def poll(self) -> None:
        """Advance without waiting for the device, unless another thread is at it."""
        try:
            with self._lock:
                if self._driver is not None:
                    return
                self._driver = threading.get_ident()
            self.check_open()
            self._scheduler.advance(wait=False)
        finally:
            self._end_turn()

    def check_open(self) -> None:
        self._check_process()
        if self.closed:
            raise TrtgenError("This Generator is closed.")

    def close(self) -> None:
        """In the middle of a step, as from a signal handler, the device is freed when that ends."""
        if os.getpid() != self._process:  # the device is the parent's, so no destructor may run
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self._lock:
            self.closed = True
            self._changed.wait_for(lambda: self._driver in (None, threading.get_ident()))
            self._free_if_closed()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise TrtgenError(
                "A Generator cannot be used after fork. Start processes with the spawn method, "
                "and make a Generator in each."
            )

    def _take_turn(self, ready: Callable[[], bool]) -> bool:
        with self._lock:
            while not ready():
                if self._driver is None:
                    self._driver = threading.get_ident()
                    return True
                self._changed.wait()
            return False

    def _end_turn(self) -> None:
        with self._lock:
            if self._driver == threading.get_ident():
                self._driver, self._turns = None, self._turns + 1
            self._changed.notify_all()
            self._free_if_closed()

    def _free_if_closed(self) -> None:
        if self.closed and self._driver is None and not self._freed:
            self._freed = True
            self._scheduler.executor.close()
