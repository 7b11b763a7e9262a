"""`trtgen serve` on loopback, and clients for it in processes of their own."""

import asyncio
import gc
import json
import math
import re
import tempfile
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp

from harness.models import GREEDY, Model
from harness.traffic import Outcome, Refused, Request, Traffic, clients, poisson
from harness.worker import Failed, Python, Worker, kill_tree

START_SECONDS = 900


class Server(NamedTuple):
    port: int
    pid: int


def body_of(request: Request) -> dict[str, object]:
    body = {"model": "model", "prompt": request.prompt, "max_tokens": request.new_tokens}
    return body | GREEDY | {"stream": True} | (request.options or {})


class Clients:
    """The clients of one process. `run` drives their event loop."""

    def __init__(self, port: int) -> None:
        async def connect() -> aiohttp.ClientSession:
            connector = aiohttp.TCPConnector(limit=0)
            return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector)

        self.port, self.run = port, asyncio.Runner().run
        self.session = self.run(connect())
        gc.disable()  # a client's own pauses would count as the server's

    async def send(self, request: Request) -> AsyncGenerator[tuple[None, str | None], None]:
        """vLLM joins the tokens that it was late for. Those are counted at the answer's end."""
        events = 0
        try:
            async with self.session.post("/v1/completions", json=body_of(request)) as response:
                response.raise_for_status()
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        choices, events = json.loads(line[6:]).get("choices"), events + 1
                        reason = choices[0].get("finish_reason") if choices else "error"
                        for _ in range(request.new_tokens - events if reason == "length" else 0):
                            yield None, None
                        yield None, reason
        except aiohttp.ClientError as error:
            raise Refused from error

    def streams(self, traffic: Traffic, count: int, seconds: float) -> list[Outcome]:
        return self.run(clients(self.send, traffic.generate(), count, seconds))

    def poisson(self, traffic: Traffic, rate: float, seconds: float) -> list[Outcome]:
        return self.run(poisson(self.send, traffic, rate, seconds))


class ClientPool(NamedTuple):
    """Spreads traffic over processes, as one could not keep up. They all read the same clock."""

    workers: list[Worker]

    def streams(self, traffic: Traffic, count: int, seconds: float = math.inf) -> list[Outcome]:
        """A limit on the traffic's requests must be a multiple of `count`."""
        shares = [len(range(n, count, len(self.workers))) for n in range(len(self.workers))]
        each = traffic.requests and traffic.requests // count
        jobs = [(traffic._replace(requests=each and each * n), n, seconds) for n in shares if n]
        return self._spread("streams", jobs)

    def poisson(self, traffic: Traffic, rate: float, seconds: float) -> list[Outcome]:
        parts = min(len(self.workers), math.ceil(rate * seconds / 20))
        return self._spread("poisson", [(traffic, rate / parts, seconds)] * parts)

    def _spread(self, method: str, jobs: list[tuple[Traffic, float, float]]) -> list[Outcome]:
        for index, (traffic, *rest) in enumerate(jobs):
            self.workers[index].send(
                method, traffic._replace(name=f"{traffic.name} {index}"), *rest
            )
        return [outcome for worker in self.workers[: len(jobs)] for outcome in worker.receive()]


@contextmanager
def serving(
    model: Model, processes: int, flags: Sequence[str] = ()
) -> Iterator[tuple[Server, ClientPool]]:
    """Both are warm."""
    settings = [f"--{name.replace('_', '-')}={value}" for name, value in model.settings.items()]
    command = "-m", "trtgen", "serve", model.source, "--device", model.device, *settings, *flags
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile())
        address = "--name=model", "--host=127.0.0.1", "--port=0"
        child = Python().start(*command, *address, stderr=log, stdout=log)
        stack.callback(kill_tree, child)
        end = time.monotonic() + START_SECONDS
        while not (found := re.search(r"127\.0\.0\.1:([1-9]\d*)\D", said := _text(log.name))):
            if child.poll() is not None or time.monotonic() > end:
                raise Failed(f"The server did not start. {said[-2000:]}")
            time.sleep(0.05)
        server = Server(int(found[1]), child.pid)
        yield server, stack.enter_context(clients_of(server.port, processes))


@contextmanager
def clients_of(port: int, processes: int) -> Iterator[ClientPool]:
    with ExitStack() as stack:
        workers = [Worker("harness.server:Clients", port) for _ in range(processes)]
        pool = ClientPool(list(map(stack.enter_context, workers)))
        pool.streams(Traffic("warm-up", [128], [8], requests=4 * processes), 4 * processes)
        yield pool


def _text(path: str) -> str:
    return Path(path).read_text(errors="replace")
