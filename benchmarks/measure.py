"""Timing one contestant in a process of its own, so that a crash costs only its own rows."""

import gc
import multiprocessing
import os
import resource
import shutil
import subprocess
import time
from array import array
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from trtgen import host

from conditions import garbage_maker, throttled_periods
from contestants import CONTESTANTS, Workload

PROMPT_IDS = 200  # the prompt is drawn from the first ids, which every vocabulary has
WARM_UP_SECONDS = 0.2  # before each measurement, to wake the GPU's clocks


class Task(NamedTuple):
    gaps: int  # it stops at this many,
    seconds: float  # or after this long
    garbage: bool = False
    new_tokens: int | None = None
    options: tuple[tuple[str, Any], ...] = ()  # these two are for trtgen only
    wait: str | None = None


class Failed(Exception):
    pass


class Worker:
    """The parent's end. The contestant starts to load at once."""

    def __init__(self, contestant: str, work: Workload) -> None:
        self._job = contestant, work
        self._start()

    def revive(self) -> None:
        """Load the contestant again if its process has ended."""
        if not self.process.is_alive():
            self._start()
            self.receive()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *self._job))
        self.process.start()
        theirs.close()

    def receive(self) -> dict[str, Any]:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            raise Failed(f"Its process died with status {self.process.exitcode}.") from None
        if isinstance(answer, str):
            self.close()
            raise Failed(answer)
        return answer

    def run(self, task: Task) -> dict[str, Any]:
        with suppress(OSError):  # `receive` says why
            self._pipe.send(task)
        return self.receive()

    def close(self) -> None:
        self._pipe.close()
        self.process.join(5)
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, name: str, work: Workload) -> None:
    os.dup2(2, 1)  # libraries' chatter stays out of the table
    try:
        started = time.perf_counter()
        contestant, tokens = CONTESTANTS[name](work), []
        prompt = np.random.default_rng(0).integers(PROMPT_IDS, size=work.prompt_tokens).tolist()
        contestant.generate(prompt, work.new_tokens, lambda token, _: tokens.append(token))
        pipe.send({"build_s": time.perf_counter() - started, "tokens": tokens})
        while True:
            task = pipe.recv()
            if task.wait:
                contestant.use(task.wait)
            gc.collect()
            _measure(contestant, prompt, work, task._replace(seconds=WARM_UP_SECONDS))
            pipe.send(_measure(contestant, prompt, work, task) | _memory())
    except EOFError:
        pass
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}"[:500])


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


def _memory() -> dict[str, float | None]:
    """Every contestant keeps the GPU memory that it has taken, so what it holds is its peak."""
    gpu = None
    if shutil.which("nvidia-smi"):
        query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
        listed = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout
        used = dict(line.split(", ") for line in listed.splitlines() if ", " in line)
        gpu = int(size) if (size := used.get(str(os.getpid()), "")).isdecimal() else None
    return {"host_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, "gpu_mib": gpu}
