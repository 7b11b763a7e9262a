"""The front end's handle on worker processes. A worker that exceeds a limit is replaced."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import psutil

from trtgen.errors import TrtgenError
from trtgen.inputs.processor import ModelInfo
from trtgen.serve import limits
from trtgen.serve.errors import ApiError
from trtgen.serve.processes import worker_process
from trtgen.serve.processes.channel import Child
from trtgen.serve.processes.jobs import Job
from trtgen.serve.processes.worker_process import Assignment, Reply

T = TypeVar("T")

WATCH_SECONDS = 0.05  # A job's time and memory are checked this often.


class WorkerPool:
    """Runs jobs in worker processes, within limits of time and memory.

    Each worker has a task, which sends the next job as soon as it has a reply. Beside many streams
    a turn of the event loop takes milliseconds, so handing a worker on would leave it mostly idle.

    `on_failure` is called with the cause if a worker cannot be replaced.
    """

    def __init__(self, size: int, model: ModelInfo, on_failure: Callable[[str], None]) -> None:
        self._size = size
        self._model = model
        self._on_failure = on_failure
        self._workers: set[Child] = set()
        self._tasks: list[asyncio.Task[None]] = []
        # The jobs that no worker has yet, oldest first, each by the future for its reply.
        self._waiting: dict[asyncio.Future[Reply], Job[Any]] = {}
        self._has_jobs = asyncio.Event()

    async def start(self) -> None:
        workers = await asyncio.gather(*(self._add_worker() for _ in range(self._size)))
        self._tasks = [asyncio.create_task(self._serve(worker)) for worker in workers]

    async def run(self, job: Job[T]) -> T:
        """Run a job. Once begun, it goes on if the client leaves, as stopping it costs a worker."""
        event_loop = asyncio.get_running_loop()
        future: asyncio.Future[Reply] = event_loop.create_future()
        self._waiting[future] = job
        self._has_jobs.set()
        timer = event_loop.call_later(limits.WORKER_WAIT_SECONDS, self._refuse_if_waiting, future)
        try:
            reply = await future
        finally:
            timer.cancel()
            self._waiting.pop(future, None)
        if reply.error:
            raise reply.error
        return cast(T, reply.result)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for worker in self._workers:
            worker.kill()

    def _refuse_if_waiting(self, future: asyncio.Future[Reply]) -> None:
        if self._waiting.pop(future, None) and not future.done():
            message = "Too many requests wait to be tokenized. Try again shortly."
            future.set_result(Reply(error=ApiError(429, message, code="queue_full")))

    async def _serve(self, worker: Child) -> None:
        """Give waiting jobs to a worker, and then to each of its replacements."""
        while True:
            while not self._waiting:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            if worker.process.poll() is None and await self._run_oldest(worker):
                continue
            worker.kill()
            self._workers.remove(worker)
            try:
                worker = await self._add_worker()
            except (OSError, TrtgenError) as error:
                return self._on_failure(str(error))

    async def _run_oldest(self, worker: Child) -> bool:
        """Run the job that has waited longest. Return whether the worker can take another."""
        future = next(iter(self._waiting))
        job = self._waiting.pop(future)
        reply = Reply(error=ApiError(503, "The server is shutting down."))
        try:
            reply = await _run_on(worker, job)
        finally:
            if not future.done():
                future.set_result(reply)
        return not reply.is_stuck

    async def _add_worker(self) -> Child:
        worker = await Child.start(worker_process.main)
        self._workers.add(worker)
        worker.send(self._model)
        try:
            await asyncio.wait_for(worker.receive(), limits.WORKER_START_SECONDS)
        except (EOFError, TimeoutError):
            raise TrtgenError("A process for tokenizing did not start.") from None
        return worker


async def _run_on(worker: Child, job: Job[Any]) -> Reply:
    watching = asyncio.create_task(_kill_past_a_limit(worker, job.max_seconds()))
    try:
        worker.send(Assignment(job, job.max_seconds()))
        reply: Reply = await worker.receive()
    except EOFError:
        message = "The process that was working on this request died."
        reply = Reply(error=ApiError(500, message), is_stuck=True)
    except Exception as error:  # The job or its reply does not survive pickling.
        reply = Reply(error=ApiError.of(error), is_stuck=True)
    finally:
        watching.cancel()
    if watching.done():
        return Reply(error=job.limit_error(watching.result()), is_stuck=True)
    return reply


async def _kill_past_a_limit(worker: Child, seconds: float) -> str:
    """Wait until a worker exceeds a limit of time or memory. Kill it, and describe that limit."""
    deadline = time.monotonic() + seconds
    memory_limit = None  # Reading a process's memory is slow, and most jobs end before a check.
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        if time.monotonic() > deadline:
            worker.kill()
            return f"{seconds} seconds"
        resident_bytes = _resident_bytes(worker)
        memory_limit = memory_limit or resident_bytes + limits.JOB_MEMORY_BYTES
        if resident_bytes > memory_limit:
            worker.kill()
            return f"{limits.JOB_MEMORY_BYTES >> 20} MiB of memory"


def _resident_bytes(worker: Child) -> int:
    with suppress(psutil.Error):
        return int(psutil.Process(worker.process.pid).memory_info().rss)
    return 0
