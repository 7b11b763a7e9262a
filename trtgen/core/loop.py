"""The engine loop: it takes requests, keeps the device's queue full, and sends out their outputs.

The loop has no thread of its own. Whichever caller waits for a token drives it for everyone. A lone
stream therefore gets its tokens with no hand-over between threads, and a caller that is slow or
gone holds nobody up. Only waiting for the device and computing a grammar mask release the GIL.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from time import perf_counter

from trtgen.core.scheduler import Scheduler, Totals
from trtgen.core.sequence import Sequence
from trtgen.core.stalls import MIN_QUEUE_SECONDS, Alarm, Lateness
from trtgen.core.step_queue import StepQueue
from trtgen.core.turns import Turns
from trtgen.engine.adapter import LoraAdapter
from trtgen.errors import TrtgenError
from trtgen.executor.protocol import Executor
from trtgen.reporting import log
from trtgen.request import LoopStats, Receiver, Request, RequestOutput, RequestStats
from trtgen.structured.guide import Guide

# The time that a slow host takes for each sample. Until it has had that time it is busy, not
# stalled, and the alarm would only add to its work.
SECONDS_PER_SAMPLE = 20e-6

_current_pid = cache(os.getpid)  # In a sandbox, a system call takes as long as a token's Python.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_current_pid.cache_clear)


class Loop:
    """Runs requests on an executor, step by step. Any thread may call any method."""

    def __init__(
        self, executor: Executor, gap_budget: float | None = None, prefix_caching: bool = True
    ) -> None:
        self.executor = executor
        self._totals = Totals()
        self._new_scheduler = partial(Scheduler, executor, gap_budget, prefix_caching, self._totals)
        self._sequences: dict[int, Sequence] = {}  # The unfinished requests by id, oldest first.

        # Only the thread that drives the loop changes these.
        self.scheduler = self._new_scheduler()
        self._queue = StepQueue(executor, self.scheduler)
        self._interrupted = False  # An exception has left the attributes above in an unknown state.

        self._turns = Turns(self._may_drive)
        self._lock = self._turns.lock
        self._freed = False
        self._pid = os.getpid()

        self.refusal: str | None = None  # If it is set, every request gets this error.
        self._pause_lock = threading.Lock()
        self._pauser: int | None = None  # The thread that has asked for a pause.
        self._held: dict[int, Sequence] = {}  # These requests wait for the end of the pause.

        self._lateness = Lateness()
        has_alarm = executor.device != "cpu" and sys.platform == "linux"
        self._alarm = Alarm(self._refill_when_late) if has_alarm else None

    @property
    def num_requests(self) -> int:
        """The number of requests that are waiting or running."""
        return len(self._sequences) + len(self._held)

    @property
    def num_turns(self) -> int:
        """The number of turns at driving that have ended. Outputs are sent only during turns."""
        return self._turns.num_ended

    def stats(self) -> LoopStats:
        num_running = sum(not sequence.finished for sequence in self.scheduler.running)
        return LoopStats(
            num_running=num_running,
            num_waiting=max(self.num_requests - num_running, 0),
            kv_cache_usage=self.scheduler.cache.usage if num_running else 0.0,
            num_preemptions=self._totals.num_preemptions,
            num_draft_tokens=self._totals.num_draft_tokens,
            num_accepted_tokens=self._totals.num_accepted_tokens,
        )

    def add_request(
        self,
        request: Request,
        receiver: Receiver,
        guide: Guide | None = None,
        adapter: LoraAdapter | None = None,
    ) -> None:
        """Queue a request, whose outputs go to `receiver`.

        A masked request needs its `guide`, and one that names an adapter needs that `adapter`.
        """
        self.check_open()
        if request.is_empty:
            receiver(RequestOutput(request.id, 0, (), perf_counter(), RequestStats(), "length"))
            return
        sequence = Sequence(request, receiver, guide, adapter)
        with self._lock:
            if self._pauser is None:
                self._sequences[request.id] = sequence
                self.scheduler.waiting.add(sequence)
            else:
                self._held[request.id] = sequence

    def abort_request(self, request_id: int) -> None:
        """End a request without a last output. An unknown or finished request is ignored."""
        if self._held:
            with self._lock:
                self._held.pop(request_id, None)
        if sequence := self._sequences.get(request_id):
            sequence.finished = True
            self._sequences.pop(request_id, None)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Drive the loop, or sleep while another thread does, until `ready` returns True."""
        self._check_process()
        try:
            # A reader that is catching up would keep the GIL from the alarm's thread.
            if self._alarm and self._alarm.is_due and ready():
                self._refill_when_late(0.0)
            while not ready():
                if self._turns.take_unless(ready):
                    self._advance(wait=True)
                    self._end_turn()
        except BaseException:
            self._end_turn()
            raise

    def wait_for_a_step(self) -> None:
        """Return once a step's outputs have been sent, or at once if there is nothing to run."""
        num_turns = self.num_turns
        self.wait_until(lambda: self.num_turns != num_turns)

    def poll(self) -> None:
        """Advance without waiting for the device, unless another thread is driving."""
        try:
            if self._turns.try_take():
                self._advance(wait=False)
        finally:
            self._end_turn()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Finish the requests that have begun, and give this thread the idle executor.

        New requests wait for the end of the pause, and then start with an empty prefix cache.
        """
        self.check_not_closed()
        with self._pause_lock:
            try:
                with self._lock:
                    self._pauser = threading.get_ident()
                if not self.refusal:
                    self.wait_until(lambda: not self._sequences)
                self._turns.take_unless(lambda: False)
                self.check_not_closed()
                self._interrupted = True
                self._restart()
                self._interrupted = False
                yield
            finally:
                self._end_pause()

    def check_open(self) -> None:
        self.check_not_closed()
        if self.refusal:
            raise TrtgenError(self.refusal)

    def check_not_closed(self) -> None:
        self._check_process()
        if self._turns.closed:
            raise TrtgenError("This Generator is closed.")

    def close(self) -> None:
        """Free the device. If a signal handler calls this within a step, that step ends first."""
        if os.getpid() != self._pid:  # The device is the parent's, so no destructor may run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self._lock:
            self._turns.close()
            self._free_unless_driven()

    def _advance(self, wait: bool) -> None:
        """Fill the queue and collect the finished steps. With `wait`, collect one at least."""
        self.check_open()
        num_collected = self._collect_and_refill(self._lateness.queue_seconds)
        if self._queue.steps and not num_collected and (wait or self.executor.ready()):
            expected = perf_counter() + self._queue.steps[0].seconds
            if self._alarm:  # The alarm's thread would only compete with this one for the GIL.
                self._alarm.clear()
            self.executor.wait()
            if self._collect_and_refill(queue_seconds=0) > 1:
                self._lateness.note(perf_counter() - expected)
        self._set_alarm()

    def _collect_and_refill(self, queue_seconds: float) -> int:
        """Collect finished steps and return their number. Fill the queue to `queue_seconds`."""
        if self._interrupted:
            self._restart()
        self._interrupted = True
        num_collected = self._queue.collect(self._sequences)
        if queue_seconds:
            self._queue.fill(queue_seconds)
        self._interrupted = False
        return num_collected

    @property
    def _has_work(self) -> bool:
        return bool(self._queue.steps or self.scheduler.running)

    def _set_alarm(self) -> None:
        if self._alarm and self._has_work:
            queue = self._queue
            first_step = queue.steps[0].seconds if queue.steps else MIN_QUEUE_SECONDS
            host_seconds = SECONDS_PER_SAMPLE * len(queue.steps) * len(self.scheduler.running)
            self._alarm.set(max(0.75 * queue.seconds, 1.5 * first_step, host_seconds))

    def _refill_when_late(self, seconds_late: float) -> None:
        """Refill the queue, which is running low because nobody drives the loop."""
        if not self._has_work:
            return
        self._lateness.note(max(seconds_late, MIN_QUEUE_SECONDS) if self._sequences else 0.0)
        try:
            self.poll()
            if self._queue.needs_masks:  # No reader is waiting to go first.
                self.poll()
            if self._alarm and self._alarm.is_due and self._has_work:
                self._alarm.set(max(0.75 * self._queue.seconds, self._lateness.queue_seconds))
        except Exception:
            if not self._turns.closed:
                log.exception("A step failed in the background. The next caller runs it again.")

    def _restart(self) -> None:
        """Recover from an exception, such as Ctrl-C, at any point of `_collect_and_refill`.

        Every request goes back in line with the tokens that it has. Samples depend only on the seed
        and the position, so each request goes on as it would have.
        """
        self.executor.reset()
        with self._lock:
            self.scheduler = self._new_scheduler()
            self._queue = StepQueue(self.executor, self.scheduler)
            for request_id, sequence in list(self._sequences.items()):
                sequence.restart()
                if sequence.finished:
                    self._sequences.pop(request_id, None)
                else:
                    self.scheduler.waiting.add(sequence)

    def _may_drive(self) -> bool:
        """Return False if this thread must leave the loop to one that has asked for a pause."""
        return (
            self._pauser is None or bool(self._sequences) or self._pauser == threading.get_ident()
        )

    def _end_pause(self) -> None:
        with self._lock:
            self._pauser = None
            for request_id, sequence in list(self._held.items()):
                self._sequences[request_id] = sequence
                self.scheduler.waiting.add(sequence)
            self._held.clear()
            self._end_turn()

    def _end_turn(self) -> None:
        self._turns.end()
        if self._turns.closed:
            with self._lock:
                self._free_unless_driven()

    def _free_unless_driven(self) -> None:
        if self._turns.driving_thread is None and not self._freed:
            self._freed = True
            if self._alarm:
                self._alarm.close()
            self.executor.close()

    def _check_process(self) -> None:
        if _current_pid() != self._pid:
            raise TrtgenError(
                "A Generator cannot be used after fork. Start processes with the spawn method, "
                "and make a Generator in each."
            )
