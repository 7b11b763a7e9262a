"""One request, from its body to its one ending."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial

from fastapi import Request, Response
from msgspec.json import encode
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from trtgen.parsing.output_processor import OutputQueue
from trtgen.serve import settings
from trtgen.serve.echo import Echo, EchoQueue
from trtgen.serve.errors import ApiError
from trtgen.serve.intake import Accepted, Job
from trtgen.serve.outbox import Holding, Outbox
from trtgen.serve.requests import RequestBody
from trtgen.serve.responses import NO_ROOM, Pieces, ResponseBody, Usage
from trtgen.serve.service import Service
from trtgen.serve.sharing import client_of
from trtgen.serve.tokens import TokenRequest

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class RequestHandler(Response):
    """The status is sent with the first token, so that an error before that has its own."""

    def __init__(
        self,
        service: Service,
        request: type[RequestBody | TokenRequest],
        response: type[ResponseBody] | None = None,
    ) -> None:
        super().__init__()
        self._service, self._metrics = service, service.metrics
        self._request_type, self._response_type = request, response
        self._arrived, self._new_tokens, self._ending = time.perf_counter(), 0, "cancelled"
        self._queues: list[OutputQueue] = []  # by choice
        self._response: ResponseBody | None = None
        self._holding = Holding(service)
        self._outbox = Outbox(self._holding)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(Request(scope, receive)))
        try:
            await self._outbox.drain(send)
        finally:
            answering.cancel()
            await asyncio.wait([answering])
            self._holding.release()

    async def _answer(self, http: Request) -> None:
        watching = None
        try:
            body = await self._body(http)
            watching = asyncio.create_task(_cancel_on_disconnect(http, asyncio.current_task()))
            client = client_of(http, self._service.cache_scope)
            self._service.check_room(1)
            request = await self._service.accept(Job(self._request_type, body, client))
            del body
            self._holding.release()
            if isinstance(request, bytes):
                self._send_ready(request)
            else:
                await self._respond(request)
            self._ending = "finished"
        except ClientDisconnect:
            pass
        except Exception as raised:
            self._refuse(ApiError.of(raised))
        finally:
            if watching:
                watching.cancel()
            self._outbox.close()
            self._count()

    async def _body(self, http: Request) -> bytes:
        # This also keeps web pages out: a browser sends that type only to a server that allows it.
        if not http.headers.get("content-type", "").lower().startswith("application/json"):
            raise ApiError(415, "Send the header Content-Type: application/json.")
        _check_size(int(http.headers.get("content-length", 0)))
        body, seconds = bytearray(), settings.BODY_SECONDS
        try:
            async with asyncio.timeout(seconds):
                async for piece in http.stream():
                    body += piece
                    _check_size(len(body))
                    self._holding.add(len(piece))
                    self._holding.check()
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {seconds} seconds.") from None
        return bytes(body)

    async def _respond(self, request: Accepted) -> None:
        service, choices = self._service, len(request.inputs)
        service.check_room(choices)
        assert self._response_type
        response = self._response = self._response_type(service.name, request, service.spellings)
        self._metrics.tokens.labels("prompt").inc(_prompt_tokens(request))
        service.open_choices += choices
        try:
            await self._generate(request, response)
        finally:
            service.open_choices -= choices

        if request.streamed:
            empty = (index for index, each in enumerate(request.inputs) if not each.limit)
            if not request.echoes:
                self._stream([response.event(index, NO_ROOM) for index in empty])
            self._stream([response.last_events(self._usage(request))])
            return
        pieces: Pieces = []
        for more in response.whole(self._queues, self._usage(request)):
            pieces += more
            await asyncio.sleep(0)
        self._send_whole(200, pieces)

    async def _generate(self, request: Accepted, response: ResponseBody) -> None:
        metrics, holding = self._metrics, self._holding
        latest = [0.0] * len(request.inputs)  # when each choice had a token
        async with aclosing(self._service.loop.read(self._open_queues(request))) as reading:
            async for arrivals in reading:
                now = time.perf_counter()
                new = arrivals
                if request.echoes:
                    new = [each for each in arrivals if not isinstance(each[1], Echo)]
                for index, _ in new:
                    if latest[index]:
                        metrics.gaps.observe(now - latest[index])
                    else:
                        metrics.first_tokens.observe(now - self._arrived)
                    latest[index] = now
                self._new_tokens += len(new)
                if request.streamed:
                    self._stream([response.event(index, chunk) for index, chunk in arrivals])
                else:
                    holding.add(sum(response.keep(index, chunk) for index, chunk in arrivals))
                holding.check()

    def _open_queues(self, request: Accepted) -> Iterator[list[OutputQueue]]:
        """For one prompt at a time, as each choice copies it."""
        for number, first in enumerate(range(0, len(request.inputs), request.n)):
            kind = partial(EchoQueue, request.echoes[number]) if request.echoes else OutputQueue
            self._queues += (
                kind(each.sequence(), self._service.tokenizer, self._arrived)
                for each in request.inputs[first : first + request.n]
            )
            yield self._queues[first:]

    def _stream(self, events: list[bytes]) -> None:
        self._outbox.headers = EVENT_HEADERS
        self._outbox.put(b"".join(events))

    def _send_whole(self, status: int, pieces: Pieces) -> None:
        length = b"%d" % sum(map(len, pieces))
        self._outbox.headers = [(b"content-type", b"application/json"), (b"content-length", length)]
        self._outbox.status = status
        self._holding.release()
        for piece in pieces:
            self._outbox.put(piece)

    def _send_ready(self, response: bytes) -> None:
        self._holding.add(len(response))
        self._holding.check()
        self._send_whole(200, [response])

    def _refuse(self, error: ApiError) -> None:
        self._ending = "failed" if error.status >= 500 else "refused"
        if self._response and self._outbox.headers:
            self._stream([self._response.failure(error)])
        else:
            self._send_whole(error.status, [encode(error.body())])

    def _usage(self, request: Accepted) -> Usage:
        cached = sum(queue.sequence.cached_tokens for queue in self._queues[:: request.n])
        reasoning = sum(queue.reasoning_tokens for queue in self._queues)
        return Usage(_prompt_tokens(request), cached, self._new_tokens, reasoning)

    def _count(self) -> None:
        self._metrics.requests.labels(self._ending).inc()
        self._metrics.tokens.labels("completion").inc(self._new_tokens)
        cached = sum(queue.sequence.cached_tokens for queue in self._queues)
        self._metrics.tokens.labels("cached").inc(cached)
        self._queues.clear()


def _prompt_tokens(request: Accepted) -> int:
    return sum(len(each.prompt) for each in request.inputs[:: request.n])


def _check_size(size: int) -> None:
    if size > settings.MAX_BODY:
        raise ApiError(413, f"The body is over {settings.MAX_BODY} bytes.")


async def _cancel_on_disconnect(http: Request, task: "asyncio.Task[None] | None") -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
    assert task
    task.cancel()
