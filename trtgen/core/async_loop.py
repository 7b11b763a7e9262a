"""Waiting for tokens in asyncio. While any task waits, one more drives the loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import get_ident

from trtgen.core.loop import Loop

BURST = 8
ROUND = 512  # chunks in a turn of all tasks. Longer bursts would make the others fall behind too.


@cache
def burst_among(tasks: int) -> int:
    """The most chunks that a task which has fallen behind gets before the others have a turn."""
    return max(1, min(BURST, ROUND // max(tasks, 1)))


class Waiters(dict[asyncio.Future[None], Callable[[], bool]]):
    """The tasks of one event loop that wait, each with its condition."""

    def __init__(self) -> None:
        self.events = asyncio.get_running_loop()  # once, as Python 3.11 makes a system call for it

    def until(self, ready: Callable[[], bool]) -> asyncio.Future[None]:
        self[future := self.events.create_future()] = ready
        return future

    def wake(self) -> None:
        for future in [f for f, ready in self.items() if ready() or f.done()]:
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
        self._drivers: dict[int, tuple[Waiters, asyncio.Task[None]]] = {}  # by thread

    def wait_until(self, ready: Callable[[], bool]) -> asyncio.Future[None]:
        driver = self._drivers.get(thread := get_ident())
        if not driver or driver[1].done() or not driver[0].events.is_running():
            task = asyncio.create_task(self._run(waiters := Waiters(), thread))
            driver = self._drivers[thread] = waiters, task
        return driver[0].until(ready)

    async def _run(self, waiters: Waiters, thread: int) -> None:
        try:
            while waiters:
                self._loop.check_open()
                if self._polls:
                    self._loop.poll()
                else:
                    await waiters.events.run_in_executor(self._threads, self._loop.wait_for_a_step)
                waiters.wake()
                await asyncio.sleep(0)  # those who were woken run, and most then wait again
        except Exception as error:
            waiters.fail(error)
        finally:
            if (driver := self._drivers.get(thread)) and driver[0] is waiters:
                del self._drivers[thread]
            for future in waiters:
                future.cancel()
