"""The processes for work whose cost a client controls. One that passes a limit is replaced."""

import asyncio
import pickle
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from trtgen.errors import TrtgenError
from trtgen.serve import intake, settings
from trtgen.serve.channel import Child
from trtgen.serve.errors import ApiError

WATCH_SECONDS = 0.05


class Workers:
    """`setup` is each one's first message. `fail` is called if one cannot be replaced."""

    def __init__(self, count: int, setup: bytes, fail: Callable[[str], None]) -> None:
        self._count, self._setup, self._fail = count, setup, fail
        self._idle = asyncio.Queue[Child]()
        self._children: set[Child] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await asyncio.gather(*(self._add() for _ in range(self._count)))

    async def accept(self, job: intake.Job) -> intake.Accepted | bytes:
        try:
            async with asyncio.timeout(settings.WORKER_WAIT_SECONDS):
                while (child := await self._idle.get()).process.poll() is not None:
                    self._replace(child)
        except TimeoutError:
            message = "Too many requests wait to be tokenized. Try again shortly."
            raise ApiError(429, message, code="queue_full") from None
        outcome = await asyncio.shield(self._work(child, job))  # leaving must not cost a worker
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for child in self._children:
            child.kill()

    async def _work(self, child: Child, job: intake.Job) -> intake.Outcome:
        child.send(pickle.dumps(job))
        reply, started, before = (
            asyncio.create_task(child.receive()),
            time.monotonic(),
            _size(child),
        )
        problem = ""
        while not problem and not (await asyncio.wait([reply], timeout=WATCH_SECONDS))[0]:
            if time.monotonic() > started + settings.WORK_SECONDS:
                problem = f"{settings.WORK_SECONDS} seconds"
            elif _size(child) > before + settings.WORK_MEMORY:
                problem = f"{settings.WORK_MEMORY >> 20} MiB of memory"
        if not problem and not reply.exception():
            answer: intake.Reply = pickle.loads(reply.result())
            if answer.stuck:
                self._replace(child)
            else:
                self._idle.put_nowait(child)
            return answer.outcome
        reply.cancel()
        self._replace(child)
        if not problem:
            return ApiError(500, "The process that was tokenizing this request died.")
        return ApiError(
            400,
            f"Checking and tokenizing this request takes over {problem}. "
            "It is too large, or the model's chat template does not end on it.",
        )

    async def _add(self) -> None:
        self._children.add(child := await Child.start(intake.main))
        child.send(self._setup)
        try:
            await asyncio.wait_for(child.receive(), settings.WORKER_START_SECONDS)
        except (EOFError, TimeoutError):
            raise TrtgenError("A process for tokenizing did not start.") from None
        self._idle.put_nowait(child)

    def _replace(self, child: Child) -> None:
        async def add() -> None:
            try:
                await self._add()
            except (OSError, TrtgenError) as error:
                self._fail(str(error))

        child.kill()
        self._children.remove(child)
        self._tasks.add(task := asyncio.create_task(add()))
        task.add_done_callback(self._tasks.discard)


def _size(child: Child) -> int:
    with suppress(psutil.Error):
        return int(psutil.Process(child.process.pid).memory_info().rss)
    return 0
