"""Running requests on the loop and reading their outputs, in threads and in asyncio."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from time import perf_counter
from typing import Generic, NamedTuple, TypeVar

from trtgen.core.async_loop import AsyncLoop, max_burst
from trtgen.core.loop import Loop
from trtgen.core.pacing import Pacer
from trtgen.engine.adapter import LoraAdapter
from trtgen.errors import TrtgenError
from trtgen.outputs import Chunk
from trtgen.parsing.logits_collector import LogitsCollector
from trtgen.parsing.output_processor import OutputProcessor
from trtgen.structured.guide import Guide
from trtgen.structured.sandbox import Sandbox

# The seconds that one turn of the event loop may take. A shorter pacing delay gives it no turn.
EVENT_LOOP_TURN = 40e-6

Reader = TypeVar("Reader", OutputProcessor, LogitsCollector)


class Job(NamedTuple, Generic[Reader]):
    """A request that is ready to run, with its output processor (the reader) and grammar guide."""

    reader: Reader
    guide: Guide | None = None
    sandbox: Sandbox | None = None  # It validates the answer, if the request has a schema.
    adapter: LoraAdapter | None = None


class Streams:
    """Submits jobs to the loop, and waits for their outputs.

    `spins` says that the host may keep a core busy while it waits for the GPU.
    """

    def __init__(self, loop: Loop, spins: bool) -> None:
        self._loop = loop
        self._spins = spins
        self.async_loop = AsyncLoop(loop, polls=spins)
        self._open: set[int] = set()  # The ids of the requests that are still being read.

    def stream(self, job: Job[OutputProcessor]) -> Generator[Chunk, None, None]:
        """Run a request, and yield a chunk for each of its tokens."""
        reader = job.reader
        pacer = Pacer()
        try:
            self._submit(job)
            while not reader.finished:
                self._loop.wait_until(reader.ready)
                chunk = reader.read()
                is_alone = len(self._open) == 1
                release_time = self._release_time(chunk, reader, pacer) if is_alone else 0.0
                if reader.finished:
                    self._close(reader)  # The caller may never ask for another chunk.
                    if reader.needs_validation:
                        _validate(job)
                while release_time and perf_counter() < release_time:
                    pass
                yield chunk
        finally:
            self._close(reader)

    async def astream(
        self, prepare: Callable[[], Awaitable[list[Job[OutputProcessor]]]]
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio, for the one job that `prepare` returns.

        `prepare` is awaited here because another generator around this one would slow each token.
        """
        (job,) = await prepare()
        reader = job.reader
        pacer = Pacer()
        burst = 0  # The chunks that this task has read without giving others a turn.
        try:
            self._submit(job)
            while not reader.finished:
                burst = burst + 1 if reader.ready() else 0
                if not burst:
                    await self.async_loop.wait_until(reader.ready)
                elif burst >= max_burst(len(self._open)):
                    burst = 0
                    await asyncio.sleep(0)
                chunk = reader.read()
                is_alone = len(self._open) == 1
                release_time = self._release_time(chunk, reader, pacer) if is_alone else 0.0
                if reader.finished:
                    self._close(reader)  # The caller may never ask for another chunk.
                    if reader.needs_validation:
                        await self.async_loop.to_thread(_validate, job)
                while release_time and perf_counter() < release_time:
                    if perf_counter() < release_time - EVENT_LOOP_TURN:
                        await asyncio.sleep(0)
                yield chunk
        finally:
            self._close(reader)

    def run(self, jobs: Iterable[Job[Reader]]) -> Iterator[Reader]:
        """Run requests, and yield each one's reader once it and all before it are finished."""
        with closing(self._run(jobs)) as events:
            for event in events:
                if callable(event):
                    self._loop.wait_until(event)
                else:
                    _validate_or_keep_error(event)
                    yield event.reader

    async def arun(self, jobs: Iterable[Job[Reader]]) -> None:
        """Run requests in asyncio, until all their readers are finished."""
        complete: list[Job[Reader]] = []
        with closing(self._run(jobs)) as events:
            for event in events:
                if callable(event):
                    await self.async_loop.wait_until(event)
                elif isinstance(event.reader, OutputProcessor) and event.reader.needs_validation:
                    complete.append(event)
        for job in complete:
            await self.async_loop.to_thread(_validate_or_keep_error, job)

    def _run(
        self, jobs: Iterable[Job[Reader]]
    ) -> Generator[Job[Reader] | Callable[[], bool], None, None]:
        """Yield the finished jobs in order, and between them the conditions to wait for.

        Enough requests are submitted to keep the batch full. More would make other callers wait.
        """
        jobs = iter(jobs)
        max_active = 2 * self._loop.executor.limits.max_batch
        unreported: deque[Job[Reader]] = deque()
        active: list[Reader] = []
        turns_read = self._loop.num_turns

        def has_news() -> bool:
            if self._loop.num_turns == turns_read:  # This saves asking hundreds of readers.
                return False
            return any(reader.ready() or reader.finished for reader in active)

        try:
            while True:
                for job in islice(jobs, max_active - len(active)):
                    unreported.append(job)
                    active.append(job.reader)
                    self._submit(job)
                while unreported and unreported[0].reader.finished:
                    yield unreported.popleft()
                if not active:
                    return
                yield has_news
                turns_read = self._loop.num_turns
                for reader in active:
                    reader.catch_up()
                for reader in [reader for reader in active if reader.finished]:
                    self._close(reader)
                    active.remove(reader)
        finally:
            for reader in active:
                self._close(reader)

    def _submit(self, job: Job[Reader]) -> None:
        self._open.add(job.reader.request.id)
        self._loop.add_request(job.reader.request, job.reader.add, job.guide, job.adapter)

    def _close(self, reader: OutputProcessor | LogitsCollector) -> None:
        """Abort the reader's request, which may still be running after a stop string."""
        self._loop.abort_request(reader.request.id)
        self._open.discard(reader.request.id)

    def _release_time(self, chunk: Chunk, reader: OutputProcessor, pacer: Pacer) -> float:
        """Return the time until which a lone stream's chunk should be held.

        Holding a token occupies the interpreter, so nothing else may be waiting for it.
        """
        if self._spins and not reader.ready():
            return pacer.release_time(chunk.device_time, reader.arrival)
        return 0.0


def _validate(job: Job[Reader]) -> None:
    """Raise an error if the job has a complete answer that does not fit its schema."""
    reader = job.reader
    if isinstance(reader, OutputProcessor) and reader.needs_validation:
        assert job.sandbox and reader.schemas
        job.sandbox.validate(reader.schemas, reader.text, reader.tool_calls)


def _validate_or_keep_error(job: Job[Reader]) -> None:
    """Validate a job of a batch. An error is kept in its reader, so it stops no other job."""
    try:
        _validate(job)
    except TrtgenError as error:
        assert isinstance(job.reader, OutputProcessor)
        job.reader.error = error
