"""What the server's requests share: the other processes, the limits and the health."""

import asyncio
import gc
import pickle
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, get_args

from trtgen import host
from trtgen.errors import ArgumentError, whole_number
from trtgen.reporting import log
from trtgen.serve import loop_process, settings
from trtgen.serve.channel import Child
from trtgen.serve.errors import ApiError
from trtgen.serve.intake import Accepted, Job
from trtgen.serve.metrics import Metrics
from trtgen.serve.remote_loop import RemoteLoop
from trtgen.serve.responses import Spellings
from trtgen.serve.settings import CacheScope
from trtgen.serve.workers import Workers


class Service:
    """`arguments` are Generator's."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        name: str | None,
        max_queue: int,
        cache_scope: CacheScope,
    ) -> None:
        if cache_scope not in get_args(CacheScope):
            raise ArgumentError(f"cache_scope must be client, key or all, not {cache_scope!r:.80}.")
        self.name, self.cache_scope = name or str(arguments["engine"]), cache_scope
        self._arguments, self._max_queue = arguments, whole_number("max_queue", max_queue, 0)
        self.metrics = Metrics()
        self.open_choices = 0  # that have a place
        self.held = 0  # bytes of bodies and responses
        self._failure: str | None = None  # after which nothing more is served
        self._cleanup = ExitStack()
        self.metrics.choices.set_function(lambda: self.open_choices)
        self.metrics.held.set_function(lambda: self.held)

    async def start(self) -> None:
        child = await Child.start(loop_process.main)
        self._cleanup.callback(child.kill)
        self.loop = RemoteLoop(child)
        model = await self.loop.open(self._arguments)
        self.places, self.tokenizer = model.max_batch + self._max_queue, model.tokenizer()
        self.model = model
        self.spellings = Spellings(self.tokenizer)
        self._cleanup.callback(asyncio.create_task(self._run_loop()).cancel)

        setup = pickle.dumps((model, self.name, settings.WORK_SECONDS))
        self._for_small = Workers(2, setup, self._fail)
        self._for_large = Workers(min(max(host.visible_cores() // 8, 1), 4), setup, self._fail)
        self._cleanup.callback(self._for_small.close)
        self._cleanup.callback(self._for_large.close)
        await asyncio.gather(self._for_small.start(), self._for_large.start())
        gc.collect()
        gc.freeze()  # a full collection would stall every stream while it visits all modules

    def close(self) -> None:
        self._cleanup.close()

    def check_health(self) -> None:
        if self._failure:
            raise ApiError(503, self._failure)

    def check_room(self, choices: int) -> None:
        self.check_health()
        if choices > self.places:
            raise ApiError(400, f"This server takes at most {self.places} choices at once.", "n")
        if self.open_choices + choices > self.places:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    async def accept(self, job: Job) -> Accepted | bytes:
        """A small body never waits behind a large one."""
        workers = self._for_small if len(job.body) <= settings.SMALL else self._for_large
        return await workers.accept(job)

    async def _run_loop(self) -> None:
        self._fail(await self.loop.run())

    def _fail(self, cause: str) -> None:
        if not self._failure:
            self._failure = f"The server must be restarted: {cause}"
            log.error(self._failure)
            self.loop.fail(self._failure)
