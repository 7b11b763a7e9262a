"""Waiting for tokens in asyncio. While any task waits, one more task drives the loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from threading import get_ident
from typing import ParamSpec, TypeVar

from trtgen.core.loop import Loop

MAX_BURST = 8
# This bounds the chunks of all tasks together. Longer bursts would make the others fall behind.
CHUNKS_PER_ROUND = 512

P = ParamSpec("P")
T = TypeVar("T")


@cache
def max_burst(num_tasks: int) -> int:
    """Return the most chunks that a task which is behind may read before others have a turn."""
    return max(1, min(MAX_BURST, CHUNKS_PER_ROUND // max(num_tasks, 1)))


class Waiters(dict[asyncio.Future[None], Callable[[], bool]]):
    """The futures that one event loop's tasks wait for, each with the condition that ends it."""

    def __init__(self) -> None:
        self.event_loop = asyncio.get_running_loop()  # In Python 3.11 this makes a system call.

    def until(self, ready: Callable[[], bool]) -> asyncio.Future[None]:
        """Return a future that `wake` completes once `ready` returns True."""
        future: asyncio.Future[None] = self.event_loop.create_future()
        self[future] = ready
        return future

    def wake(self) -> None:
        for future in [future for future, ready in self.items() if ready() or future.done()]:
            del self[future]
            if not future.done():
                future.set_result(None)

    def fail(self, error: Exception) -> None:
        for future in self:
            if not future.done():
                future.set_exception(error)
        self.clear()


@dataclass(frozen=True, slots=True)
class DrivingTask:
    """The task that drives the loop for one event loop's waiters."""

    waiters: Waiters
    task: asyncio.Task[None]


class AsyncLoop:
    """Drives a `Loop` from asyncio.

    If it `polls`, it checks the GPU between the event loop's other work, and wakes no thread.
    Otherwise it waits for each step in a thread.
    """

    def __init__(self, loop: Loop, polls: bool) -> None:
        self._loop = loop
        self._polls = polls
        self._threads = ThreadPoolExecutor()  # The event loop's own threads may all be busy.
        self._driving_tasks: dict[int, DrivingTask] = {}  # By the event loop's thread id.
        # This has an item for each running call of `to_thread`. Unlike a counter, a set needs no
        # lock when event loops in several threads change it.
        self._thread_calls: set[object] = set()

    async def to_thread(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do what `asyncio.to_thread` does, and stop polling the GPU until the function returns.

        Polling takes the GIL back too quickly for another thread to get it, so the function would
        take many times as long.
        """
        call = object()
        self._thread_calls.add(call)
        try:
            return await asyncio.to_thread(function, *args, **kwargs)
        finally:
            self._thread_calls.remove(call)

    def wait_until(self, ready: Callable[[], bool]) -> asyncio.Future[None]:
        thread = get_ident()
        driving = self._driving_tasks.get(thread)
        if not driving or driving.task.done() or not driving.waiters.event_loop.is_running():
            waiters = Waiters()
            driving = DrivingTask(waiters, asyncio.create_task(self._drive(waiters, thread)))
            self._driving_tasks[thread] = driving
        return driving.waiters.until(ready)

    async def _drive(self, waiters: Waiters, thread: int) -> None:
        try:
            while waiters:
                self._loop.check_open()
                if self._polls and not self._thread_calls:
                    self._loop.poll()
                else:
                    step = self._loop.wait_for_a_step
                    await waiters.event_loop.run_in_executor(self._threads, step)
                waiters.wake()
                await asyncio.sleep(0)  # The tasks that were woken run, and most then wait again.
        except Exception as error:
            waiters.wake()  # Some may have their tokens, as when `sleep` has let them finish.
            waiters.fail(error)
        finally:
            driving = self._driving_tasks.get(thread)
            if driving and driving.waiters is waiters:
                del self._driving_tasks[thread]
            for future in waiters:
                future.cancel()
