"""The loop that keeps the device's queue full.

Whoever waits for a token drives it for everyone. A single stream therefore gets its tokens with no
hand-over between threads, and a caller that is slow or gone holds nobody up. Only waiting for the
device, and computing a grammar's mask, release the GIL.

A step with masks needs the tokens of the step before it, but only for its sampler. So it is
submitted without that, and the masks are computed while its forward pass runs. Readers get those
tokens first, so that a slow mask does not show in their gaps.
"""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from time import perf_counter

from trtgen.core.scheduler import Scheduler
from trtgen.core.sequence import Sequence
from trtgen.core.speculation import Speculation
from trtgen.core.stalls import SHORTEST_QUEUE, Alarm, BeforeCollections, Lateness
from trtgen.core.step import Step
from trtgen.errors import TrtgenError
from trtgen.executor.protocol import Executor
from trtgen.speculative.proposer import Proposer

# Samples in flight. A host that is late for all the tokens it has to hand out would only get later
# with a deeper queue, and hand them out in bursts.
MOST_AHEAD = 1024
# What a slow host takes for each sample. Until it has had that time it is busy and not held up, so
# the alarm would only add to its work.
SECONDS_EACH = 20e-6

_this_process = cache(os.getpid)  # in a sandbox, a system call takes as long as a token's Python
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_this_process.cache_clear)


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
        self._queued = 0.0  # their seconds
        self._needs_masks = False  # the last of them does, and nothing may be queued behind it
        self._interrupted = False
        self._busy = threading.Lock()  # held while the above and the scheduler change

        self._lock = threading.RLock()  # entered directly: its C code cannot be interrupted
        self._changed = threading.Condition(self._lock)
        self._driver: int | None = None  # the thread whose turn it is
        self._turns = 0  # that have ended
        self._closed = self._freed = False
        self._process = os.getpid()

        self._lateness, runs_ahead = Lateness(), executor.device != "cpu"
        self._alarm = Alarm(self._step_in) if runs_ahead and sys.platform == "linux" else None
        self._collections = BeforeCollections(self._stock_up) if runs_ahead else None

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
            if self._alarm and self._alarm.is_past and ready():  # a reader that is catching up
                self._step_in(0.0)  # would keep the GIL from the alarm's thread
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
        """Fill the queue, and hand out the finished steps' tokens. With `wait`, one at least."""
        self.check_open()
        finished = self._exchange(self._lateness.queue_seconds)
        if self._in_flight and not finished and (wait or self.executor.ready()):
            expected = perf_counter() + self._in_flight[0].seconds
            if self._alarm:  # its thread would only compete with this one for the GIL
                self._alarm.clear()
            self.executor.wait()
            if self._exchange(0) > 1:
                self._lateness.note(perf_counter() - expected)
        self._set_alarm()

    def _exchange(self, queue_seconds: float) -> int:
        """Collect the finished steps, and count them. Then queue that much work, if any."""
        if self._collections:
            self._collections.hasten()
        with self._busy:
            if self._interrupted:
                self._start_again()
            self._interrupted = True
            if self._needs_masks:
                self._send_masks()
            queue, finished = self._in_flight, 0
            while len(queue) > self._needs_masks and self.executor.ready():
                step, finished = queue.popleft(), finished + 1
                self._queued -= step.seconds
                self.scheduler.update(step, self.executor.collect())
            if queue_seconds:
                self._fill_queue(queue_seconds)
            if self._collections:
                self._collections.watch(self._at_work)
            self._interrupted = False
        return finished

    def _fill_queue(self, seconds: float, hurry: bool = False) -> None:
        """Unless we `hurry`, tokens that have arrived meanwhile go before a deeper queue."""
        queue, before = self._in_flight, len(self._in_flight)
        while len(queue) < self.executor.depth and (len(queue) < 2 or self._queued < seconds):
            if not hurry and len(queue) > before + 1 and self.executor.ready():
                break
            if not hurry and len(queue) > 2 and len(queue) * len(queue[-1].sequences) >= MOST_AHEAD:
                break
            if self._needs_masks or not (step := self.scheduler.schedule()):
                break
            self.executor.submit(step.batch)
            queue.append(step)
            self._queued += step.seconds
            if step.batch.masked:
                self._send_masks()

    def _set_alarm(self) -> None:
        if self._alarm and self._at_work:
            first = self._in_flight[0].seconds if self._in_flight else SHORTEST_QUEUE
            samples = len(self._in_flight) * len(self.scheduler.running)
            self._alarm.set(max(0.75 * self._queued, 1.5 * first, SECONDS_EACH * samples))

    def _send_masks(self) -> None:
        """Those of the last step, unless it has to wait for others."""
        self._needs_masks = len(self._in_flight) > 1
        if not self._needs_masks:
            self.executor.sample(self._in_flight[0].masks())

    @property
    def _at_work(self) -> bool:
        return bool(self._in_flight or self.scheduler.running)

    def _step_in(self, late: float) -> None:
        """The queue is running low. An error is left for the next caller to meet."""
        if self._at_work:
            self._lateness.note(max(late, SHORTEST_QUEUE) if self._open else 0.0)
            with suppress(Exception):
                self.poll()
                if self._needs_masks:  # they are not left until readers have had their turn
                    self.poll()
                if self._alarm and self._alarm.is_past and self._at_work:
                    self._alarm.set(max(0.75 * self._queued, self._lateness.queue_seconds))

    def _stock_up(self, seconds: float) -> None:
        """This may run at any point of any thread, so it waits for nothing."""
        if os.getpid() == self._process and self._busy.acquire(blocking=False):
            with suppress(Exception):
                if not (self._interrupted or self._closed):
                    self._interrupted = True
                    self._fill_queue(seconds, hurry=True)
                    self._set_alarm()
                    self._interrupted = False
            self._busy.release()
            if self._closed:
                with self._lock:
                    self._free_if_closed()

    def _start_again(self) -> None:
        """Recover from an exception, such as Ctrl-C, at any point of `_advance`.

        Every sequence goes back in line, with the tokens that it has. Samples depend only on the
        seed and the position, so it goes on as it would have.
        """
        self.executor.reset()
        if self._proposer:
            self._proposer.reset()
        self._in_flight.clear()
        self._queued, self._needs_masks = 0.0, False
        with self._lock:
            self.scheduler = self._new_scheduler()
            for sequence in list(self._open):
                sequence.restart()
                self.scheduler.waiting.append(sequence)

    def _take_turn(self, ready: Callable[[], bool]) -> bool:
        """Sleepers wake one another, oldest first. All at once would crowd out the driver."""
        with self._lock:
            while not ready():
                if self._driver is None:
                    self._driver = threading.get_ident()
                    return True
                before = self._turns
                self._changed.wait()
                if self._turns != before:
                    self._changed.notify()
            return False

    def _end_turn(self) -> None:
        with self._lock:
            if self._driver == threading.get_ident():
                self._driver, self._turns = None, self._turns + 1
            self._changed.notify(sys.maxsize if self._closed else 1)
            self._free_if_closed()

    def _free_if_closed(self) -> None:
        if self._closed and self._driver is None and not (self._freed or self._busy.locked()):
            self._freed = True
            for part in (self._alarm, self._collections, self.executor, self._proposer):
                if part:
                    part.close()

    def _check_process(self) -> None:
        if _this_process() != self._process:
            raise TrtgenError(
                "A Generator cannot be used after fork. Start processes with the spawn method, "
                "and make a Generator in each."
            )
