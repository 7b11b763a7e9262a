"""Workers that load side by side, and then each have the machine to themselves."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

import psutil

from harness.worker import Worker, process_tree

Job = TypeVar("Job")


def take_turns(
    needs: Mapping[Job, float], memory: float, start: Callable[[Job], Worker | None], limit: float
) -> Iterator[tuple[Job, Worker, float]]:
    """Yields each worker and its seconds of loading, once it has answered or passed the `limit`.

    Until the next is asked for, all others are stopped, and that time does not count for them.
    Jobs start in their order, whenever what they need of the `memory` is free.
    """

    def clock() -> float:
        return time.perf_counter() - paused

    waiting, loading, paused = list(needs), {}, 0.0
    with ExitStack() as workers:
        while waiting or loading:
            for job in list(waiting):
                if not loading or needs[job] + sum(needs[other] for other in loading) <= memory:
                    waiting.remove(job)
                    if worker := start(job):
                        loading[job] = workers.enter_context(worker), clock()
            for job, (worker, started) in list(loading.items()):
                if (seconds := clock() - started) > limit or worker.has_answered():
                    del loading[job]
                    began = time.perf_counter()
                    with _stopped([other for other, _ in loading.values()]), worker:
                        yield job, worker, seconds
                    paused += time.perf_counter() - began
                    break
            else:
                time.sleep(0.05)


@contextmanager
def _stopped(workers: list[Worker]) -> Iterator[None]:
    """With their children, also those that start meanwhile."""
    stopped: set[psutil.Process] = set()
    try:
        while new := {p for worker in workers for p in process_tree(worker.process.pid)} - stopped:
            stopped |= new
            for process in new:
                with suppress(psutil.Error):
                    process.suspend()
        yield
    finally:
        for process in stopped:
            with suppress(psutil.Error):
                process.resume()
