"""Timing the gaps between the tokens of one peer of the jitter benchmark, in its own process."""

import gc
import time
from array import array
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

import numpy as np

from trtgen import host

from harness import Row
from harness.conditions import computing_thread, garbage_maker, throttled_periods
from harness.models import NUM_PROMPT_IDS, random_prompt
from peers.streaming import PEERS, Workload

WARM_UP_SECONDS = 0.2  # This wakes the GPU's clocks before each measurement.
PAUSE_SECONDS = 0.1
TOKENS_BEFORE_PAUSE = 8
PAUSED_ANSWER_LENGTH = 768  # The request must outlast the pause.


class Task(NamedTuple):
    """What happens inside the peer's process while it is timed."""

    makes_garbage: bool = False
    has_computing_thread: bool = False
    # The other fields are for trtgen only.
    interface: str = "stream"
    options: Row | None = None
    wait: str = "spin"
    pause: Callable[[float], None] | None = None  # The reader calls this once in each request.


class GapTimer:
    """Loads a peer in a worker process, and times it under the tasks that it is given."""

    def __init__(self, name: str, work: Workload) -> None:
        self._name = name
        self._work = work
        self._peer = PEERS[name](work)
        self._prompt = random_prompt(work.prompt_length)
        self._first_answer: list[int] = []
        self._peer.stream(
            self._prompt, work.answer_length, lambda token, _: self._first_answer.append(token)
        )

    def first_answer(self) -> list[int]:
        """Return the tokens for a prompt that all peers got."""
        return self._first_answer

    def run(self, task: Task, max_gaps: float, seconds: float) -> Row:
        """Send requests until there are `max_gaps` gaps, or `seconds` have passed."""
        if self._name == "trtgen":
            self._peer.set_wait(task.wait)
        gc.collect()
        self._measure(task._replace(pause=None), max_gaps, min(seconds, WARM_UP_SECONDS))
        with computing_thread() if task.has_computing_thread else nullcontext():
            return self._measure(task, max_gaps, seconds)

    def _measure(self, task: Task, max_gaps: float, seconds: float) -> Row:
        answer_length = self._work.answer_length
        if task.pause:
            room = self._work.model.max_positions - self._work.prompt_length
            answer_length = min(PAUSED_ANSWER_LENGTH, room)
        interface = getattr(self._peer, task.interface)
        throttled_before = throttled_periods()
        cpu_before = time.process_time()
        reader = _Reader(task, answer_length, max_gaps, seconds)
        with suppress(_Enough):
            while True:
                # With a new start, no request finds its prompt in the prefix cache.
                self._prompt[:3] = np.random.randint(NUM_PROMPT_IDS, size=3).tolist()
                reader.begin_request()
                interface(self._prompt, answer_length, reader.on_token, **(task.options or {}))
        elapsed = time.perf_counter() - reader.started
        cpu_seconds = time.process_time() - cpu_before
        return reader.summary() | {
            "cores": cpu_seconds / elapsed,
            "quota": host.cpu_quota(),
            "throttled": throttled_periods() - throttled_before,
        }


class _Enough(Exception):
    """The reader raises this to end a request in any peer."""


class _Reader:
    """The application that gets the tokens. It keeps times in arrays, which make no garbage."""

    def __init__(self, task: Task, answer_length: int, max_gaps: float, seconds: float) -> None:
        self._pause = task.pause
        self._make_garbage = garbage_maker() if task.makes_garbage else None
        self._answer_length = answer_length
        self._max_gaps = max_gaps
        self._gaps = array("d")
        self._gpu_steps = array("d")
        self._first_token_waits = array("d")
        self.started = time.perf_counter()
        self._deadline = self.started + seconds

    def begin_request(self) -> None:
        self._num_tokens = 0
        self._last_time = time.perf_counter()

    def on_token(self, token: int, gpu_seconds: float | None, arrival: float | None = None) -> None:
        now = arrival or time.perf_counter()
        if self._num_tokens:
            self._gaps.append(now - self._last_time)
            if gpu_seconds is not None:
                self._gpu_steps.append(gpu_seconds)
        else:
            self._first_token_waits.append(now - self._last_time)
        self._last_time = now
        self._num_tokens += 1

        if self._make_garbage:
            self._make_garbage()
        if self._pause and self._num_tokens == TOKENS_BEFORE_PAUSE:
            self._pause(PAUSE_SECONDS)
        # A paused request is read to its end, as the tokens after the pause are the result.
        may_stop = self._num_tokens == self._answer_length if self._pause else bool(self._gaps)
        if may_stop and (len(self._gaps) >= self._max_gaps or now > self._deadline):
            raise _Enough

    def summary(self) -> Row:
        """Return the figures in ms, over the pooled gaps of all requests."""
        gaps = np.array(self._gaps) * 1e3
        gpu_steps = np.array(self._gpu_steps) * 1e3
        p50, p99, p999 = np.percentile(gaps, [50, 99, 99.9]).tolist()
        row = {
            "count": len(gaps),
            "mean": float(gaps.mean()),
            "p50": p50,
            "p99/p50": p99 / p50,
            "p99.9/p50": p999 / p50,
            "max": float(gaps.max()),
            "spikes": int((gaps > 2 * p50).sum()),
        }
        if len(gpu_steps):
            row["GPU p50"], row["GPU p99"] = np.percentile(gpu_steps, [50, 99]).tolist()
            row["GPU max"] = float(gpu_steps.max())
        row["TTFT"] = float(np.median(self._first_token_waits)) * 1e3
        return row | {"gaps": gaps.round(4).tolist(), "GPU steps": gpu_steps.round(4).tolist()}
