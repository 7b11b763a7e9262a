"""Timing the gaps of one contestant of the jitter benchmark, in its own process."""

import gc
import resource
import time
from array import array
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trtgen import host

from conditions import garbage_maker, throttled_periods
from contestants import CONTESTANTS, Workload
from machine import gpu_mib
from models import PROMPT_IDS, random_prompt

WARM_UP_SECONDS = 0.2  # before each measurement, to wake the GPU's clocks


class Task(NamedTuple):
    gaps: int  # it stops at this many,
    seconds: float  # or after this long
    garbage: bool = False
    new_tokens: int | None = None
    options: tuple[tuple[str, Any], ...] = ()  # these two are for trtgen only
    wait: str | None = None


class Measured:
    def __init__(self, name: str, work: Workload) -> None:
        started, self.work, self.tokens = time.perf_counter(), work, []
        self.contestant = CONTESTANTS[name](work)
        self.prompt = random_prompt(work.prompt_tokens)
        self.contestant.generate(self.prompt, work.new_tokens, lambda t, _: self.tokens.append(t))
        self.seconds = time.perf_counter() - started

    def loaded(self) -> dict[str, Any]:
        return {"build_s": self.seconds, "tokens": self.tokens}

    def run(self, task: Task) -> dict[str, Any]:
        if task.wait:
            self.contestant.use(task.wait)
        gc.collect()
        _measure(self.contestant, self.prompt, self.work, task._replace(seconds=WARM_UP_SECONDS))
        row = _measure(self.contestant, self.prompt, self.work, task)
        # Every contestant keeps the GPU memory that it has taken, so what it holds is its peak.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return row | {"host_mib": peak, "gpu_mib": gpu_mib()}


class _Enough(Exception):
    pass


def _measure(contestant: Any, prompt: list[int], work: Workload, task: Task) -> dict[str, Any]:
    gaps, steps, firsts = (array("d") for _ in range(3))  # these make no garbage
    make_garbage = garbage_maker() if task.garbage else None

    def deliver(token: int, step: float | None) -> None:
        nonlocal previous, first
        now = time.perf_counter()
        if first:
            firsts.append(now - previous)
        else:
            gaps.append(now - previous)
            if step is not None:
                steps.append(step)
        previous, first = now, False
        if make_garbage:
            make_garbage()
        if len(gaps) >= task.gaps or (gaps and now - started > task.seconds):
            raise _Enough

    throttled, cpu, started = throttled_periods(), time.process_time(), time.perf_counter()
    with suppress(_Enough):
        while True:
            prompt[0] = (prompt[0] + 1) % PROMPT_IDS  # so that no cache can be reused
            previous, first = time.perf_counter(), True
            count = task.new_tokens or work.new_tokens
            contestant.generate(prompt, count, deliver, **dict(task.options))
    cores = (time.process_time() - cpu) / (time.perf_counter() - started)
    return {
        "gaps_ms": [round(gap * 1e3, 4) for gap in gaps],
        "gpu_steps_ms": [round(step * 1e3, 4) for step in steps],
        "first_token_ms": float(np.median(firsts)) * 1e3,
        "cores": cores,
        "throttled_periods": throttled_periods() - throttled,
        "quota_cores": host.cpu_quota(),
    }
