"""Clients for an OpenAI-compatible server on loopback, in processes of their own."""

import asyncio
import gc
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import aiohttp

from harness import Row
from harness.models import GREEDY
from harness.traffic import Outcome, Refused, Request, TokenStream, Traffic, closed_loop, poisson
from harness.worker import Worker

COMPLETIONS = "/v1/completions"
MIN_ARRIVALS_PER_PROCESS = 20


def request_body(request: Request) -> Row:
    body = {"model": "model", "prompt": request.prompt, "max_tokens": request.num_new_tokens}
    return body | GREEDY | {"stream": True} | (request.options or {})


class Clients:
    """The clients of one process. `run` runs a coroutine on their event loop."""

    def __init__(self, port: int) -> None:
        async def connect() -> aiohttp.ClientSession:
            connector = aiohttp.TCPConnector(limit=0)
            return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector)

        self.port = port
        self.run = asyncio.Runner().run
        self.session = self.run(connect())
        gc.disable()  # A client's own pauses would count as the server's.

    async def send(self, request: Request) -> TokenStream:
        num_events = 0
        try:
            async with self.session.post(COMPLETIONS, json=request_body(request)) as response:
                response.raise_for_status()
                async for line in response.content:
                    if not line.startswith(b"data: {"):
                        continue
                    num_events += 1
                    choices = json.loads(line.removeprefix(b"data: ")).get("choices")
                    finish_reason = choices[0].get("finish_reason") if choices else "error"
                    if finish_reason == "length":
                        # An event can hold several tokens. The extra ones are counted at the end.
                        for _ in range(request.num_new_tokens - num_events):
                            yield None, None
                    yield None, finish_reason
        except aiohttp.ClientError as error:
            raise Refused from error

    def closed_loop(self, traffic: Traffic, num_clients: int, seconds: float) -> list[Outcome]:
        return self.run(closed_loop(self.send, traffic.requests(), num_clients, seconds))

    def poisson(self, traffic: Traffic, rate: float, seconds: float) -> list[Outcome]:
        return self.run(poisson(self.send, traffic, rate, seconds))


class ClientPool:
    """Spreads traffic over processes, as one could not keep up. They all read the same clock."""

    def __init__(self, workers: list[Worker]) -> None:
        self._workers = workers

    def closed_loop(
        self, traffic: Traffic, num_clients: int, seconds: float = math.inf
    ) -> list[Outcome]:
        """Run `num_clients` clients, each of which sends its next request when its last has ended.

        If the traffic has a number of requests, that must be a multiple of `num_clients`.
        """
        num_workers = min(len(self._workers), num_clients)
        calls = []
        for index in range(num_workers):
            own_clients = len(range(index, num_clients, num_workers))
            own_traffic = traffic
            if traffic.num_requests:
                num_requests = traffic.num_requests // num_clients * own_clients
                own_traffic = traffic._replace(num_requests=num_requests)
            calls.append((own_traffic, own_clients, seconds))
        return self._spread("closed_loop", calls)

    def poisson(self, traffic: Traffic, rate: float, seconds: float) -> list[Outcome]:
        num_workers = min(len(self._workers), math.ceil(rate * seconds / MIN_ARRIVALS_PER_PROCESS))
        return self._spread("poisson", [(traffic, rate / num_workers, seconds)] * num_workers)

    def _spread(self, method: str, calls: list[tuple[Traffic, float, float]]) -> list[Outcome]:
        for index, (traffic, *arguments) in enumerate(calls):
            own_traffic = traffic._replace(name=f"{traffic.name} {index}")
            self._workers[index].send(method, own_traffic, *arguments)
        return [outcome for worker in self._workers[: len(calls)] for outcome in worker.receive()]


@contextmanager
def client_pool(port: int, num_processes: int) -> Iterator[ClientPool]:
    """Start the client processes, and warm up both them and the server."""
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker("harness.http_clients:Clients", port))
            for _ in range(num_processes)
        ]
        pool = ClientPool(workers)
        num_clients = 4 * num_processes
        pool.closed_loop(Traffic("warm-up", [128], [8], num_requests=num_clients), num_clients)
        yield pool
