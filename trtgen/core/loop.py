"""The loop that keeps the device's queue full. It has no thread of its own.

Whoever waits for a token drives it for everyone. A single stream therefore gets its tokens with no
hand-over between threads, and a caller that is slow or gone holds nobody up.
"""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from trtgen.core.scheduler import Scheduler
from trtgen.core.sequence import Sequence
from trtgen.core.speculation import Speculation
from trtgen.core.step import Step
from trtgen.errors import TrtgenError
from trtgen.executor.protocol import Executor
from trtgen.speculative.proposer import Proposer

# The queue holds about this much work: enough to ride out a late host, and little to wait behind.
QUEUE_SECONDS = 0.002


class Loop:
    """Any thread may call any method."""

    def __init__(
        self,
        executor: Executor,
        proposer: Proposer | None = None,
        gap_budget: float | None = None,
        prefix_caching: bool = True,
    ) -> None:
        self.executor, self._proposer = executor, proposer
        speculation = Speculation(executor, proposer) if proposer else None
        self._new_scheduler = partial(Scheduler, executor, gap_budget, prefix_caching, speculation)
        self.scheduler = self._new_scheduler()
        self._open: dict[Sequence, None] = {}  # all that is needed to start again, in order
        self._in_flight: deque[Step] = deque()
        self._interrupted = False

        self._lock = threading.RLock()  # entered directly: its C code cannot be interrupted
        self._changed = threading.Condition(self._lock)
        self._driver: int | None = None  # the thread whose turn it is
        self._turns = 0  # that have ended
        self._closed = self._freed = False
        self._process = os.getpid()

    @property
    def load(self) -> int:
        """How many sequences are submitted and not yet cancelled."""
        return len(self._open)

    def submit(self, sequence: Sequence) -> None:
        self.check_open()
        with self._lock:
            self._open[sequence] = None
            self.scheduler.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Every submitted sequence ends here, also one that has finished."""
        sequence.cancelled = True
        self._open.pop(sequence, None)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        self._check_process()
        try:
            while not ready():
                if self._take_turn(ready):
                    self._advance(wait=True)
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
            self._advance(wait=False)
        finally:
            self._end_turn()

    def check_open(self) -> None:
        self._check_process()
        if self._closed:
            raise TrtgenError("This Generator is closed.")

    def close(self) -> None:
        """In the middle of a step, as from a signal handler, the device is freed when that ends."""
        if os.getpid() != self._process:  # the device is the parent's, so no destructor may run
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self._lock:
            self._closed = True
            self._changed.wait_for(lambda: self._driver in (None, threading.get_ident()))
            self._free_if_closed()

    def _advance(self, wait: bool) -> None:
        """Fill the queue, and hand out the oldest step's tokens, or without `wait` those ready."""
        self.check_open()
        if self._interrupted:
            self._start_again()
        self._interrupted = True
        for _ in range(1 if wait else self.executor.depth):
            self._fill_queue()
            if not (self._in_flight and (wait or self.executor.ready())):
                break
            self.scheduler.update(self._in_flight.popleft(), self.executor.collect())
        self._interrupted = False

    def _fill_queue(self) -> None:
        queue = self._in_flight
        while len(queue) < self.executor.depth:
            if len(queue) > 1 and sum(step.seconds for step in queue) > QUEUE_SECONDS:
                return
            if not (step := self.scheduler.schedule()):
                return
            self.executor.submit(step.batch)
            queue.append(step)

    def _start_again(self) -> None:
        """Recover from an exception, such as Ctrl-C, at any point of `_advance`.

        Every sequence goes back in line, with the tokens that it has. Samples depend only on the
        seed and the position, so it goes on as it would have.
        """
        self.executor.reset()
        if self._proposer:
            self._proposer.reset()
        self._in_flight.clear()
        with self._lock:
            self.scheduler = self._new_scheduler()
            for sequence in list(self._open):
                sequence.restart()
                self.scheduler.waiting.append(sequence)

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
        if self._closed and self._driver is None and not self._freed:
            self._freed = True
            self.executor.close()
            if self._proposer:
                self._proposer.close()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise TrtgenError(
                "A Generator cannot be used after fork. Start processes with the spawn method, "
                "and make a Generator in each."
            )
