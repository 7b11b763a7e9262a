"""Waiting for tokens in asyncio. While any task waits, one more drives the loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from trtgen.core.loop import Loop


class Waiters(dict[asyncio.Future[None], Callable[[], bool]]):
    """The tasks of one event loop that wait, each with its condition."""

    def until(self, ready: Callable[[], bool]) -> asyncio.Future[None]:
        self[future := asyncio.get_running_loop().create_future()] = ready
        return future

    def wake(self) -> None:
        for future in [f for f, ready in self.items() if f.done() or ready()]:
            del self[future]
            if not future.done():
                future.set_result(None)

    def fail(self, error: Exception) -> None:
        for future in self:
            if not future.done():
                future.set_exception(error)
        self.clear()


class AsyncLoop:
    """If it `polls`, it looks at the GPU between the event loop's other work, and wakes no thread.

    Otherwise each step is waited for in a thread.
    """

    def __init__(self, loop: Loop, polls: bool) -> None:
        self._loop, self._polls = loop, polls
        self._threads = ThreadPoolExecutor()  # the event loop's own may all be busy
        self._drivers: dict[asyncio.AbstractEventLoop, tuple[Waiters, asyncio.Task[None]]] = {}

    def wait_until(self, ready: Callable[[], bool]) -> asyncio.Future[None]:
        events = asyncio.get_running_loop()
        if not (driver := self._drivers.get(events)) or driver[1].done():
            driver = self._drivers[events] = Waiters(), events.create_task(self._run(events))
        return driver[0].until(ready)

    async def _run(self, events: asyncio.AbstractEventLoop) -> None:
        waiters, _ = self._drivers[events]
        try:
            while waiters:
                self._loop.check_open()
                if self._polls:
                    self._loop.poll()
                else:
                    await events.run_in_executor(self._threads, self._loop.wait_for_a_step)
                waiters.wake()
                await asyncio.sleep(0)  # those who were woken run, and most then wait again
        except Exception as error:
            waiters.fail(error)
        finally:
            del self._drivers[events]
            for future in waiters:
                future.cancel()
