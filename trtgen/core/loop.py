"""The engine loop: it takes requests, keeps the device's queue full, and sends out their outputs.

The loop has no thread of its own. Whichever caller waits for a token drives it for everyone. A lone
stream therefore gets its tokens with no hand-over between threads, and a caller that is slow or
gone holds nobody up. Only waiting for the device and computing a grammar mask release the GIL.

A masked step is one that samples under grammar masks. It needs the tokens of the step before it,
but only for sampling. So it is submitted without its masks, and they are computed while its forward
pass runs. Readers get the earlier tokens first, so that a slow mask does not show in their gaps.
"""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from time import perf_counter

from trtgen.core.scheduler import Scheduler, Totals
from trtgen.core.sequence import Sequence
from trtgen.core.stalls import MIN_QUEUE_SECONDS, Alarm, Lateness
from trtgen.core.step import Step
from trtgen.engine.adapter import LoraAdapter
from trtgen.errors import TrtgenError
from trtgen.executor.protocol import Executor
from trtgen.reporting import log
from trtgen.request import LoopStats, Receiver, Request, RequestOutput, RequestStats
from trtgen.structured.guide import Guide

# A host that is late because it has so many tokens to hand out would only get later with a deeper
# queue, and hand them out in bursts.
MAX_SAMPLES_IN_FLIGHT = 1024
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
        self._in_flight: deque[Step] = deque()
        self._queued_seconds = 0.0
        self._needs_masks = False  # The last step waits for masks, so none can be queued after it.
        self._interrupted = False  # An exception has left the attributes above in an unknown state.

        # The lock is entered directly and not through the condition, as Ctrl-C cannot interrupt C
        # code.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._driving_thread: int | None = None  # Whose turn it is to drive the loop.
        self.num_turns = 0  # Outputs are sent during turns, and this counts those that have ended.
        self._closed = False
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
                if self._take_turn(ready):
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
            with self._lock:
                if self._driving_thread is not None or (self._pauser and self._is_pausers_turn()):
                    return
                self._driving_thread = threading.get_ident()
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
                self._take_turn(lambda: False)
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
        if self._closed:
            raise TrtgenError("This Generator is closed.")

    def close(self) -> None:
        """Free the device. If a signal handler calls this within a step, that step ends first."""
        if os.getpid() != self._pid:  # The device is the parent's, so no destructor may run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self._lock:
            self._closed = True
            self._changed.wait_for(lambda: self._driving_thread in (None, threading.get_ident()))
            self._free_if_closed()

    def _advance(self, wait: bool) -> None:
        """Fill the queue and collect the finished steps. With `wait`, collect one at least."""
        self.check_open()
        num_collected = self._collect_and_refill(self._lateness.queue_seconds)
        if self._in_flight and not num_collected and (wait or self.executor.ready()):
            expected = perf_counter() + self._in_flight[0].seconds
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
        if self._needs_masks:
            self._send_masks()
        num_collected = 0
        while len(self._in_flight) > self._needs_masks and self.executor.ready():
            step = self._in_flight.popleft()
            self._queued_seconds -= step.seconds
            for sequence in self.scheduler.update(step, self.executor.collect()):
                self._sequences.pop(sequence.request.id, None)
            num_collected += 1
        if queue_seconds:
            self._fill_queue(queue_seconds)
        self._interrupted = False
        return num_collected

    def _fill_queue(self, seconds: float) -> None:
        queue = self._in_flight
        depth_before = len(queue)
        while len(queue) < self.executor.depth and not self._needs_masks:
            if len(queue) >= 2 and self._queued_seconds >= seconds:
                break
            if len(queue) > 2 and len(queue) * len(queue[-1].sequences) >= MAX_SAMPLES_IN_FLIGHT:
                break
            if len(queue) > depth_before + 1 and self.executor.ready():
                break  # Tokens that have arrived meanwhile go before a deeper queue.
            step = self.scheduler.schedule()
            if not step:
                break
            self.executor.submit(step.batch)
            queue.append(step)
            self._queued_seconds += step.seconds
            if step.batch.masked:
                self._send_masks()

    def _send_masks(self) -> None:
        """Send the last step's masks, unless earlier steps have yet to be collected."""
        self._needs_masks = len(self._in_flight) > 1
        if not self._needs_masks:
            self.executor.sample(self._in_flight[0].masks(self.executor.drafts))

    @property
    def _has_work(self) -> bool:
        return bool(self._in_flight or self.scheduler.running)

    def _set_alarm(self) -> None:
        if self._alarm and self._has_work:
            first_step = self._in_flight[0].seconds if self._in_flight else MIN_QUEUE_SECONDS
            host_seconds = SECONDS_PER_SAMPLE * len(self._in_flight) * len(self.scheduler.running)
            self._alarm.set(max(0.75 * self._queued_seconds, 1.5 * first_step, host_seconds))

    def _refill_when_late(self, seconds_late: float) -> None:
        """Refill the queue, which is running low because nobody drives the loop."""
        if not self._has_work:
            return
        self._lateness.note(max(seconds_late, MIN_QUEUE_SECONDS) if self._sequences else 0.0)
        try:
            self.poll()
            if self._needs_masks:  # No reader is waiting to go first.
                self.poll()
            if self._alarm and self._alarm.is_due and self._has_work:
                self._alarm.set(max(0.75 * self._queued_seconds, self._lateness.queue_seconds))
        except Exception:
            if not self._closed:
                log.exception("A step failed in the background. The next caller runs it again.")

    def _restart(self) -> None:
        """Recover from an exception, such as Ctrl-C, at any point of `_collect_and_refill`.

        Every request goes back in line with the tokens that it has. Samples depend only on the seed
        and the position, so each request goes on as it would have.
        """
        self.executor.reset()
        self._in_flight.clear()
        self._queued_seconds = 0.0
        self._needs_masks = False
        with self._lock:
            self.scheduler = self._new_scheduler()
            for request_id, sequence in list(self._sequences.items()):
                sequence.restart()
                if sequence.finished:
                    self._sequences.pop(request_id, None)
                else:
                    self.scheduler.waiting.add(sequence)

    def _take_turn(self, ready: Callable[[], bool]) -> bool:
        """Take a turn at driving and return True, or return False as soon as `ready` holds.

        Sleeping threads wake one another, oldest first. Waking all at once would crowd out the
        thread that drives.
        """
        with self._lock:
            while not ready():
                if self._driving_thread is None and not (self._pauser and self._is_pausers_turn()):
                    self._driving_thread = threading.get_ident()
                    return True
                num_turns = self.num_turns
                self._changed.wait()
                if self.num_turns != num_turns:
                    self._changed.notify()
            return False

    def _is_pausers_turn(self) -> bool:
        """Tell whether this thread must leave the loop to another, which has asked for a pause."""
        return not self._sequences and self._pauser != threading.get_ident()

    def _end_pause(self) -> None:
        with self._lock:
            self._pauser = None
            for request_id, sequence in list(self._held.items()):
                self._sequences[request_id] = sequence
                self.scheduler.waiting.add(sequence)
            self._held.clear()
            self._end_turn()

    def _end_turn(self) -> None:
        with self._lock:
            if self._driving_thread == threading.get_ident():
                self.num_turns += 1
                self._driving_thread = None
            self._changed.notify(sys.maxsize if self._closed else 1)
            self._free_if_closed()

    def _free_if_closed(self) -> None:
        if self._closed and self._driving_thread is None and not self._freed:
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
