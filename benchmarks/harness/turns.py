"""Workers that load side by side, and then each have the machine to themselves."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Generic, NamedTuple, TypeVar

from harness.processes import suspended
from harness.worker import Worker

Job = TypeVar("Job")


class Turn(NamedTuple, Generic[Job]):
    job: Job
    worker: Worker
    load_seconds: float  # This leaves out the time for which the worker was stopped.


def take_turns(
    bytes_needed: Mapping[Job, float],
    free_bytes: float,
    start: Callable[[Job], Worker | None],
    load_timeout: float,
) -> Iterator[Turn[Job]]:
    """Start each job once its memory is free. Yield it when it has loaded, or has timed out.

    All other workers are stopped until the caller asks for the next turn, which ends this worker.
    """
    waiting = list(bytes_needed)
    loading: dict[Job, Worker] = {}
    start_times: dict[Job, float] = {}
    with ExitStack() as workers:
        while waiting or loading:
            for job in list(waiting):
                bytes_in_use = sum(bytes_needed[other] for other in loading)
                if loading and bytes_in_use + bytes_needed[job] > free_bytes:
                    continue
                waiting.remove(job)
                if worker := start(job):
                    loading[job] = workers.enter_context(worker)
                    start_times[job] = time.perf_counter()

            now = time.perf_counter()
            due = [
                job
                for job, worker in loading.items()
                if worker.has_answered() or now - start_times[job] > load_timeout
            ]
            if not due:
                time.sleep(0.05)
                continue
            job = due[0]
            worker = loading.pop(job)
            with suspended(other.process.pid for other in loading.values()), worker:
                yield Turn(job, worker, now - start_times[job])
            for other in loading:
                start_times[other] += time.perf_counter() - now
