"""Waiting for tokens in asyncio. While any task of a loop waits, one more drives the scheduler."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from trtgen.runtime.turns import Turns

Waiters = dict[asyncio.Future[None], Callable[[], bool]]


class Pump:
    """If it `polls`, it looks at the GPU between the loop's other work, so no thread has to wake.

    Otherwise each step is waited for in a thread.
    """

    def __init__(self, turns: Turns, polls: bool) -> None:
        self._turns, self._polls = turns, polls
        self._threads = ThreadPoolExecutor()  # the loop's own may all be busy
        self._loops: dict[asyncio.AbstractEventLoop, tuple[Waiters, asyncio.Task[None]]] = {}

    async def wait_until(self, ready: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        if loop not in self._loops or self._loops[loop][1].done():
            self._loops[loop] = {}, loop.create_task(self._run(loop))
        future = loop.create_future()
        self._loops[loop][0][future] = ready
        await future

    async def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        waiters, _ = self._loops[loop]
        try:
            while waiters:
                if self._polls:
                    self._turns.poll()
                else:
                    await loop.run_in_executor(self._threads, self._turns.wait_for_a_step)
                for future in [f for f, ready in waiters.items() if f.done() or ready()]:
                    del waiters[future]
                    if not future.done():
                        future.set_result(None)
                await asyncio.sleep(0)  # those who were woken run, and most then wait again
        except Exception as error:
            for future in waiters:
                if not future.done():
                    future.set_exception(error)
        finally:
            del self._loops[loop]
            for future in waiters:
                future.cancel()
