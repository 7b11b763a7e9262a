"""What all requests share: the child processes, the limits, the store and the server's health."""

import asyncio
import gc
from collections.abc import Coroutine, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from starlette.requests import HTTPConnection

from trtgen import host
from trtgen.errors import ArgumentError
from trtgen.reporting import log
from trtgen.serve import limits
from trtgen.serve.admission import Admission, MemoryBudget
from trtgen.serve.auth import Client
from trtgen.serve.config import ServerConfig
from trtgen.serve.errors import ApiError
from trtgen.serve.metrics import Metrics
from trtgen.serve.processes import model_process
from trtgen.serve.processes.channel import Child
from trtgen.serve.processes.jobs import Job
from trtgen.serve.processes.model_client import ModelClient
from trtgen.serve.processes.worker_pool import WorkerPool
from trtgen.serve.protocol.response import TokenSpellings
from trtgen.serve.responses_api.store import ResponseStore

T = TypeVar("T")

NUM_SMALL_WORKERS = 2
MAX_LARGE_WORKERS = 4
CORES_PER_LARGE_WORKER = 8
EXPIRY_SECONDS = 10  # Expired responses are dropped from memory this often.


class ServerState:
    """The parts of the server that outlive a request.

    Call `start` in the event loop that will handle the requests, before any other use.
    """

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.memory = MemoryBudget()
        self.store = ResponseStore()
        self._cleanup = ExitStack()

    async def start(self, load_arguments: Mapping[str, Any]) -> None:
        """Load the model with Generator's arguments, and start the workers."""
        if self.config.name in (load_arguments.get("adapters") or ()):
            raise ArgumentError(f"The model and an adapter are both called {self.config.name!r}.")
        # This future gets the cause as its result when the server cannot go on.
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        child = await Child.start(model_process.main)
        self._cleanup.callback(child.kill)
        self.model = ModelClient(child)
        self.model_info = await self.model.load(load_arguments)
        self._run_in_background(self._receive_outputs())
        self._run_in_background(self._expire_stored_responses())

        self.tokenizer = self.model_info.tokenizer()
        self.spellings = TokenSpellings(self.tokenizer)
        self.admission = Admission(self.model_info.max_batch, self.config.max_queue)
        self.metrics = Metrics(self.model, self.admission, self.memory, self.store)

        num_large_workers = host.visible_cores() // CORES_PER_LARGE_WORKER
        self._small_workers = self._new_pool(NUM_SMALL_WORKERS)
        self._large_workers = self._new_pool(min(max(num_large_workers, 1), MAX_LARGE_WORKERS))
        await asyncio.gather(self._small_workers.start(), self._large_workers.start())
        gc.collect()
        gc.freeze()  # A full collection would stall every stream while it visits all modules.

    def close(self) -> None:
        self._cleanup.close()

    def check_health(self) -> None:
        if self.failure.done():
            raise ApiError(503, self.failure.result())

    def client_of(self, http: HTTPConnection) -> Client:
        return Client.of(http, self.config.api_key, self.config.cache_scope)

    async def run_job(self, job: Job[T]) -> T:
        """Run a job in a worker process. A small job never waits behind a large one."""
        is_small = job.num_bytes() <= limits.SMALL_BYTES
        pool = self._small_workers if is_small else self._large_workers
        return await pool.run(job)

    def _new_pool(self, size: int) -> WorkerPool:
        pool = WorkerPool(size, self.model_info, self._fail)
        self._cleanup.callback(pool.close)
        return pool

    def _run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._cleanup.callback(task.cancel)

    async def _receive_outputs(self) -> None:
        self._fail(await self.model.receive_outputs())

    async def _expire_stored_responses(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_SECONDS)
            self.store.drop_expired()

    def _fail(self, cause: str) -> None:
        if not self.failure.done():
            message = f"The server must be restarted: {cause}"
            log.error(message)
            self.failure.set_result(message)
            self.model.fail(message)
