"""Timing the inter-token latency (ITL) of one peer of the jitter benchmark, in its own process."""

import gc
import time
from array import array
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from trtgen import host

from harness import Row
from harness.conditions import computing_thread, garbage_maker, throttled_periods
from harness.models import PROMPT_IDS, random_prompt
from peers.streaming import PEERS, Workload

WARM_UP_SECONDS = 0.2  # before each measurement, to wake the GPU's clocks
PAUSE_SECONDS, PAUSE_AT, PAUSED_TOKENS = 0.1, 8, 768  # the request must outlast the pause


class Task(NamedTuple):
    """What happens inside the peer's process."""

    garbage: bool = False
    thread: bool = False
    interface: str = "stream"  # this and the rest are for trtgen only
    options: tuple[tuple[str, Any], ...] = ()
    wait: str = "spin"
    pause: Callable[[float], None] | None = None  # called once in each request


class Measured:
    def __init__(self, name: str, work: Workload) -> None:
        self.name, self.work, self._tokens = name, work, []
        self.peer, self.prompt = PEERS[name](work), random_prompt(work.prompt_tokens)
        self.peer.stream(self.prompt, work.new_tokens, lambda t, _: self._tokens.append(t))

    def tokens(self) -> list[int]:
        return self._tokens

    def run(self, task: Task, gaps: int, seconds: float) -> Row:
        """It stops at that many gaps, or after that long."""
        if self.name == "trtgen":
            self.peer.use(task.wait)
        gc.collect()
        self._measure(task._replace(pause=None), gaps, min(seconds, WARM_UP_SECONDS))
        with computing_thread() if task.thread else nullcontext():
            return self._measure(task, gaps, seconds)

    def _measure(self, task: Task, most: int, seconds: float) -> Row:
        gaps, steps, firsts = (array("d") for _ in range(3))  # these make no garbage
        make_garbage = garbage_maker() if task.garbage else None
        room = self.work.model.positions - self.work.prompt_tokens
        count = min(PAUSED_TOKENS, room) if task.pause else self.work.new_tokens

        def deliver(token: int, step: float | None, now: float | None = None) -> None:
            nonlocal previous, index
            now = now or time.perf_counter()
            (gaps if index else firsts).append(now - previous)
            if index and step is not None:
                steps.append(step)
            previous, index = now, index + 1
            if make_garbage:
                make_garbage()
            if task.pause and index == PAUSE_AT:
                task.pause(PAUSE_SECONDS)
            may_stop = index == count if task.pause else gaps
            if may_stop and (len(gaps) >= most or now - started > seconds):
                raise _Enough

        throttled, cpu, started = throttled_periods(), time.process_time(), time.perf_counter()
        with suppress(_Enough):
            while True:
                self.prompt[:3] = np.random.randint(
                    PROMPT_IDS, size=3
                ).tolist()  # nothing is cached
                previous, index = time.perf_counter(), 0
                getattr(self.peer, task.interface)(
                    self.prompt, count, deliver, **dict(task.options)
                )
        elapsed = time.perf_counter() - started
        return _summarize(np.array(gaps) * 1e3, np.array(steps) * 1e3) | {
            "TTFT": float(np.median(firsts)) * 1e3,
            "cores": (time.process_time() - cpu) / elapsed,
            "quota": host.cpu_quota(),
            "throttled": throttled_periods() - throttled,
        }


class _Enough(Exception):
    pass


def _summarize(gaps: np.ndarray, steps: np.ndarray) -> Row:
    """Over the pooled raw gaps of all requests."""
    p50, p99, p999, worst = np.percentile(gaps, [50, 99, 99.9, 100]).tolist()
    row = {"count": len(gaps), "mean": float(gaps.mean()), "p50": p50, "p99/p50": p99 / p50}
    row |= {"p99.9/p50": p999 / p50, "max": worst, "spikes": int((gaps > 2 * p50).sum())}
    if len(steps):
        names = "GPU p50", "GPU p99", "GPU max"
        row |= zip(names, np.percentile(steps, [50, 99, 100]).tolist(), strict=True)
    return row | {"gaps": gaps.round(4).tolist(), "GPU steps": steps.round(4).tolist()}
