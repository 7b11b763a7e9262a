"""Running requests and handing their tokens to the callers, in threads and in asyncio."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing
from time import perf_counter

from trtgen.outputs import Chunk
from trtgen.pacing import Pacer
from trtgen.reader import Reader
from trtgen.runtime.pump import Pump
from trtgen.runtime.scheduler import Scheduler
from trtgen.runtime.turns import Turns

BURST = 8  # the most chunks that a task which has fallen behind gets before others have a turn
LOOP_TURN = 40e-6  # seconds: the end of a hold is not worth a turn of the event loop


class Delivery:
    """`spins` says that a core is ours for waiting on a GPU."""

    def __init__(self, scheduler: Scheduler, turns: Turns, spins: bool) -> None:
        self._scheduler, self._turns, self._spins = scheduler, turns, spins
        self._pump = Pump(turns, polls=spins)

    def stream(self, reader: Reader) -> Generator[Chunk, None, None]:
        pacer = Pacer(self._scheduler.executor.move_seconds)
        try:
            self._scheduler.submit(reader.request)
            while not reader.finish_reason:
                self._turns.wait_until(reader.ready)
                chunk, release = self._read(reader, pacer)
                while perf_counter() < release:
                    pass
                yield chunk
        finally:
            self._scheduler.cancel(reader.request)

    async def astream(self, reader: Reader) -> AsyncGenerator[Chunk, None]:
        pacer, burst = Pacer(self._scheduler.executor.move_seconds), 0
        try:
            self._scheduler.submit(reader.request)
            while not reader.finish_reason:
                burst = burst + 1 if reader.ready() else 0
                if not burst:
                    self._turns.check_open()
                    await self._pump.wait_until(reader.ready)
                elif burst % BURST == 0:
                    await asyncio.sleep(0)
                chunk, release = self._read(reader, pacer)
                while perf_counter() < release:
                    if perf_counter() < release - LOOP_TURN:
                        await asyncio.sleep(0)
                yield chunk
        finally:
            self._scheduler.cancel(reader.request)

    def read_all(self, readers: list[Reader]) -> None:
        with closing(self._reading(readers)) as conditions:
            for ready in conditions:
                self._turns.wait_until(ready)

    async def aread_all(self, readers: list[Reader]) -> None:
        with closing(self._reading(readers)) as conditions:
            for ready in conditions:
                await self._pump.wait_until(ready)

    def _read(self, reader: Reader, pacer: Pacer) -> tuple[Chunk, float]:
        """The next chunk, and the time until which it is held."""
        chunk = reader.read()
        # Holding a token takes the interpreter, so it must keep nothing else waiting.
        paced = self._spins and self._scheduler.load == 1 and not reader.ready()
        if chunk.finish_reason:  # the caller may never ask again
            self._scheduler.cancel(reader.request)
        return chunk, pacer.release_time(chunk.device_time, reader.arrival) if paced else 0

    def _reading(self, readers: list[Reader]) -> Generator[Callable[[], bool], None, None]:
        """Read to the end, and yield what to wait for.

        It keeps the batch full, but queues no more than that, so that other callers get a turn.
        """
        waiting = deque(reader for reader in readers if not reader.finish_reason)
        active: list[Reader] = []
        try:
            while waiting or active:
                while waiting and len(active) < 2 * self._scheduler.executor.buckets.max_batch:
                    active.append(waiting.popleft())
                    self._scheduler.submit(active[-1].request)
                yield lambda: any(map(Reader.ready, active))
                for reader in active:
                    reader.catch_up()
                    if reader.finished:
                        self._scheduler.cancel(reader.request)
                active[:] = [reader for reader in active if not reader.finished]
        finally:
            for reader in active:
                self._scheduler.cancel(reader.request)
