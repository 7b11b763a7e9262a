"""The front end's handle on worker processes. A worker that exceeds a limit is replaced."""

import asyncio
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

import psutil

from trtgen.errors import TrtgenError
from trtgen.serve import limits
from trtgen.serve.errors import ApiError
from trtgen.serve.processes import worker_process
from trtgen.serve.processes.channel import Child
from trtgen.serve.processes.jobs import Job
from trtgen.serve.processes.worker_process import Reply, WorkerSetup

T = TypeVar("T")

WATCH_SECONDS = 0.05  # A job's time and memory are checked this often.


class WorkerPool:
    """Runs jobs in worker processes, within limits of time and memory.

    `on_failure` is called with the cause if a worker cannot be replaced.
    """

    def __init__(self, size: int, setup: WorkerSetup, on_failure: Callable[[str], None]) -> None:
        self._size = size
        self._setup = setup
        self._on_failure = on_failure
        self._workers: set[Child] = set()
        self._idle = asyncio.Queue[Child]()
        self._replacements: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await asyncio.gather(*(self._add_worker() for _ in range(self._size)))

    async def run(self, job: Job[T]) -> T:
        worker = await self._idle_worker()
        # The job goes on if the client leaves, because stopping it would cost the worker.
        reply = await asyncio.shield(self._run_on(worker, job))
        if reply.error:
            raise reply.error
        return cast(T, reply.result)

    def close(self) -> None:
        for task in self._replacements:
            task.cancel()
        for worker in self._workers:
            worker.kill()

    async def _idle_worker(self) -> Child:
        try:
            async with asyncio.timeout(limits.WORKER_WAIT_SECONDS):
                while True:
                    worker = await self._idle.get()
                    if worker.process.poll() is None:
                        return worker
                    self._replace(worker)
        except TimeoutError:
            message = "Too many requests wait to be tokenized. Try again shortly."
            raise ApiError(429, message, code="queue_full") from None

    async def _run_on(self, worker: Child, job: Job[T]) -> Reply:
        worker.send(pickle.dumps(job))
        receiving = asyncio.create_task(worker.receive())
        passed_limit = await _watch(worker, receiving, job.max_seconds())
        if passed_limit:
            receiving.cancel()
            reply = Reply(error=job.limit_error(passed_limit), is_stuck=True)
        elif receiving.exception():
            message = "The process that was working on this request died."
            reply = Reply(error=ApiError(500, message), is_stuck=True)
        else:
            reply = pickle.loads(receiving.result())
        if reply.is_stuck:
            self._replace(worker)
        else:
            self._idle.put_nowait(worker)
        return reply

    async def _add_worker(self) -> None:
        worker = await Child.start(worker_process.main)
        self._workers.add(worker)
        worker.send(pickle.dumps(self._setup))
        try:
            await asyncio.wait_for(worker.receive(), limits.WORKER_START_SECONDS)
        except (EOFError, TimeoutError):
            raise TrtgenError("A process for tokenizing did not start.") from None
        self._idle.put_nowait(worker)

    def _replace(self, worker: Child) -> None:
        async def add_or_fail() -> None:
            try:
                await self._add_worker()
            except (OSError, TrtgenError) as error:
                self._on_failure(str(error))

        worker.kill()
        self._workers.remove(worker)
        task = asyncio.create_task(add_or_fail())
        self._replacements.add(task)
        task.add_done_callback(self._replacements.discard)


async def _watch(worker: Child, receiving: "asyncio.Task[bytes]", seconds: float) -> str | None:
    """Wait for a worker's reply. If the worker exceeds a limit first, describe that limit."""
    deadline = time.monotonic() + seconds
    memory_limit = None  # Reading a process's memory is slow, and most jobs end before a check.
    while True:
        done, _ = await asyncio.wait([receiving], timeout=WATCH_SECONDS)
        if done:
            return None
        if time.monotonic() > deadline:
            return f"{seconds} seconds"
        resident_bytes = _resident_bytes(worker)
        memory_limit = memory_limit or resident_bytes + limits.JOB_MEMORY_BYTES
        if resident_bytes > memory_limit:
            return f"{limits.JOB_MEMORY_BYTES >> 20} MiB of memory"


def _resident_bytes(worker: Child) -> int:
    with suppress(psutil.Error):
        return int(psutil.Process(worker.process.pid).memory_info().rss)
    return 0
