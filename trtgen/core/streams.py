"""Running requests and handing their tokens to the callers, in threads and in asyncio."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from time import perf_counter

from trtgen.core.async_loop import AsyncLoop, burst_among
from trtgen.core.loop import Loop
from trtgen.core.pacing import Pacer
from trtgen.outputs import Chunk
from trtgen.parsing.output_processor import OutputQueue

LOOP_TURN = 40e-6  # seconds: the end of a hold is not worth a turn of the event loop


class Streams:
    """`spins` says that a core is ours for waiting on a GPU."""

    def __init__(self, loop: Loop, spins: bool) -> None:
        self._loop, self._spins = loop, spins
        self._async_loop = AsyncLoop(loop, polls=spins)

    def stream(self, queue: OutputQueue) -> Generator[Chunk, None, None]:
        pacer = Pacer()
        try:
            self._loop.submit(queue.sequence)
            while not queue.finish_reason:
                self._loop.wait_until(queue.ready)
                chunk, release = self._read(queue, pacer)
                while perf_counter() < release:
                    pass
                yield chunk
        finally:
            self._loop.cancel(queue.sequence)

    async def astream(
        self, make: Callable[[], Awaitable[list[OutputQueue]]]
    ) -> AsyncGenerator[Chunk, None]:
        """`make` gives one queue. To await it in a generator around this would slow each token."""
        (queue,), pacer, burst = await make(), Pacer(), 0
        try:
            self._loop.submit(queue.sequence)
            while not queue.finish_reason:
                burst = burst + 1 if queue.ready() else 0
                if not burst:
                    await self._async_loop.wait_until(queue.ready)
                elif burst >= burst_among(self._loop.load):
                    burst = 0
                    await asyncio.sleep(0)
                chunk, release = self._read(queue, pacer)
                while release and perf_counter() < release:
                    if perf_counter() < release - LOOP_TURN:
                        await asyncio.sleep(0)
                yield chunk
        finally:
            self._loop.cancel(queue.sequence)

    def read_all(self, queues: list[OutputQueue]) -> None:
        with closing(self._reading(queues)) as conditions:
            for ready in conditions:
                self._loop.wait_until(ready)

    async def aread_all(self, queues: list[OutputQueue]) -> None:
        with closing(self._reading(queues)) as conditions:
            for ready in conditions:
                await self._async_loop.wait_until(ready)

    def in_order(self, queues: Iterable[OutputQueue]) -> Generator[OutputQueue, None, None]:
        """Yield each queue as soon as it and all before it are finished."""
        begun = deque[OutputQueue]()

        def noted() -> Iterable[OutputQueue]:
            for queue in queues:
                begun.append(queue)
                yield queue

        with closing(self._reading(noted())) as conditions:
            for ready in conditions:
                while begun and begun[0].finished:
                    yield begun.popleft()
                self._loop.wait_until(ready)
        yield from begun

    def _read(self, queue: OutputQueue, pacer: Pacer) -> tuple[Chunk, float]:
        """The next chunk, and the time until which it is held."""
        chunk = queue.read()
        # Holding a token takes the interpreter, so it must keep nothing else waiting.
        paced = self._spins and self._loop.load == 1 and not queue.ready()
        if chunk.finish_reason:  # the caller may never ask again
            self._loop.cancel(queue.sequence)
        return chunk, pacer.release_time(chunk.device_time, queue.arrival) if paced else 0

    def _reading(self, queues: Iterable[OutputQueue]) -> Generator[Callable[[], bool], None, None]:
        """Read to the end, and yield what to wait for.

        It keeps the batch full, but submits no more than that, so that other callers get a turn.
        """
        waiting = (queue for queue in queues if not queue.finish_reason)
        active: list[OutputQueue] = []
        try:
            while True:
                for queue in islice(
                    waiting, 2 * self._loop.executor.limits.max_batch - len(active)
                ):
                    active.append(queue)
                    self._loop.submit(queue.sequence)
                if not active:
                    return
                yield lambda: any(map(OutputQueue.ready, active))
                for queue in active:
                    queue.catch_up()
                    if queue.finished:
                        self._loop.cancel(queue.sequence)
                active[:] = [queue for queue in active if not queue.finished]
        finally:
            for queue in active:
                self._loop.cancel(queue.sequence)
