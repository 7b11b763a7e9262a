"""Deciding which of the waiting threads drives the engine loop, and waking the others."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from threading import get_ident


class Turns:
    """Lets one thread at a time drive the loop. Outputs are sent only during a turn.

    After a turn, the sleeping threads wake one another, oldest first, and only one is being woken
    at any time. More would crowd the driving thread out of the GIL. If a round of wake-ups takes
    longer than a step, the device goes on, and each thread finds several tokens.

    While `may_drive` returns False in a thread, that thread gets no turn.
    """

    def __init__(self, may_drive: Callable[[], bool]) -> None:
        # The lock is entered directly and not through the condition, as Ctrl-C cannot interrupt C
        # code.
        self.lock = threading.RLock()
        self.num_ended = 0
        self.driving_thread: int | None = None
        self.closed = False
        self._may_drive = may_drive
        self._ended_after_closing = threading.Condition(self.lock)
        # Each sleeping thread's id, oldest first, with the queue in which any item wakes it.
        self._sleepers: dict[int, SimpleQueue[None]] = {}

    def try_take(self) -> bool:
        """Take a turn and return True, unless this thread would have to wait for it."""
        with self.lock:
            if self.driving_thread is not None or not self._may_drive():
                return False
            self.driving_thread = get_ident()
            return True

    def take_unless(self, ready: Callable[[], bool]) -> bool:
        """Take a turn and return True, or return False as soon as `ready` holds.

        If this raises, as on Ctrl-C, the caller must call `end`.
        """
        while True:
            with self.lock:
                if ready():
                    return False
                if self.try_take():
                    return True
                num_ended = self.num_ended
                wakeups = self._sleepers[get_ident()] = SimpleQueue()
            wakeups.get()
            with self.lock:
                self._sleepers.pop(get_ident(), None)
                # Otherwise all later sleepers have seen the latest outputs too.
                if self.num_ended != num_ended:
                    self._wake_oldest()

    def end(self) -> None:
        """End this thread's turn or its sleep, if it has either."""
        with self.lock:
            thread = get_ident()
            if self.driving_thread == thread:
                self.num_ended += 1
                self.driving_thread = None
            if self._sleepers:
                self._sleepers.pop(thread, None)
                self._wake_oldest()
            if self.closed:
                self._ended_after_closing.notify_all()

    def close(self) -> None:
        """Set `closed`, and wait until no other thread is driving."""
        with self.lock:
            self.closed = True
            self._ended_after_closing.wait_for(lambda: self.driving_thread in (None, get_ident()))

    def _wake_oldest(self) -> None:
        """Wake the oldest sleeper. It stays the oldest until it runs, so no second one is woken."""
        if wakeups := next(iter(self._sleepers.values()), None):
            wakeups.put(None)
