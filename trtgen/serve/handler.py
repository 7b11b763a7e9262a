"""One completion request, from its body to its one ending."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from trtgen.errors import DeviceError, TrtgenError
from trtgen.reporting import log
from trtgen.sampling_params import GivenParams
from trtgen.serve.errors import ApiError
from trtgen.serve.requests import RequestBody
from trtgen.serve.responses import Json, Part, ResponseBody, usage
from trtgen.serve.service import Service
from trtgen.serve.sharing import cache_salt, client_of

T = TypeVar("T")

MAX_BODY, BODY_SECONDS = 2 * 2**20, 30
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class RequestHandler(Response):
    """The status is sent with the first token, so that an error before that has its own."""

    def __init__(
        self, service: Service, request: type[RequestBody], response: type[ResponseBody]
    ) -> None:
        super().__init__()
        self._service, self._metrics = service, service.metrics
        self._request_type, self._response_type = request, response
        self._arrived, self._streaming, self._new_tokens = time.perf_counter(), False, 0
        self._starting = asyncio.Lock()
        self._choices: dict[int, Json] = {}  # of a response that is not streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, ending = send, "cancelled"
        try:
            request = self._request_type.parse(await _body(Request(scope, receive)))
            self._service.check_model(request.model)
            client = client_of(Request(scope), self._service.cache_scope)
            labels = request.prompt_cache_key, request.user
            request.cache_salt = cache_salt(client, request.cache_salt, *labels)
            with self._service.admitted(request.choices):
                last = await _while_connected(self._run(request), receive)
            ending = "finished"
        except ClientDisconnect:
            return
        except Exception as raised:
            error = self._noted(raised)
            ending = "failed" if error.status >= 500 else "refused"
            last = _event(error.body()) if self._streaming else error.response()
        finally:
            self._metrics.requests.labels(ending).inc()
            self._metrics.tokens.labels("completion").inc(self._new_tokens)
        if isinstance(last, bytes):
            await send({"type": "http.response.body", "body": last})
        else:
            await last(scope, receive, send)

    async def _run(self, request: RequestBody) -> bytes | Response:
        """Returns the end of the stream, or the whole response."""
        generator, n = self._service.generator, request.n or 1
        prompts = await asyncio.to_thread(list, map(generator.encode, request.prompts))
        self._metrics.tokens.labels("prompt").inc(prompt_tokens := sum(map(len, prompts)))
        response = self._response_type(
            request.model, bool(request.stream), self._service.token_bytes
        )
        if with_usage := bool(request.stream_options and request.stream_options.include_usage):
            response.head["usage"] = None

        options = request.options(generator.max_context)
        choice = self._stream if request.stream else self._generate
        async with asyncio.TaskGroup() as group:
            for index in range(request.choices):
                own = options | {"seed": None if request.seed is None else request.seed + index % n}
                group.create_task(choice(response, index, prompts[index // n], own))
                await asyncio.sleep(0)  # starting many at once would hold up other streams
        counts = usage(prompt_tokens, self._new_tokens)
        if request.stream:
            closing = _event(response.head | {"choices": []} | counts) if with_usage else b""
            return closing + b"data: [DONE]\n\n"
        choices = [self._choices[index] for index in range(request.choices)]
        return Response(
            to_json(response.head | {"choices": choices} | counts), media_type="application/json"
        )

    async def _generate(
        self, response: ResponseBody, index: int, prompt: list[int], options: GivenParams
    ) -> None:
        waited = time.perf_counter() - self._arrived
        result = await self._service.generator.agenerate(prompt, **options)
        self._new_tokens += len(result.token_ids)
        self._metrics.tokens.labels("cached").inc(result.cached_tokens)
        if result.timings.time_to_first_token is not None:
            self._metrics.first_tokens.observe(waited + result.timings.time_to_first_token)
        for gap in result.timings.gaps:
            self._metrics.gaps.observe(gap)
        self._choices[index] = response.choice(index, Part.of_result(result))

    async def _stream(
        self, response: ResponseBody, index: int, prompt: list[int], options: GivenParams
    ) -> None:
        before, first = self._arrived, True
        async with aclosing(self._service.generator.astream(prompt, **options)) as chunks:
            async for chunk in chunks:
                now = time.perf_counter()
                (self._metrics.first_tokens if first else self._metrics.gaps).observe(now - before)
                before, first = now, False
                self._new_tokens += 1
                await self._emit(response, index, Part.of_chunk(chunk))
        if first:  # there was no room for a token
            await self._emit(response, index, Part("", "length", None))

    async def _emit(self, response: ResponseBody, index: int, part: Part) -> None:
        if not self._streaming:
            async with self._starting:
                if not self._streaming:
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS}
                    )
                    self._streaming = True
        event = _event(response.head | {"choices": [response.choice(index, part)]})
        await self._send({"type": "http.response.body", "body": event, "more_body": True})

    def _noted(self, error: BaseException) -> ApiError:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, DeviceError) and not self._service.failure:
            self._service.failure = str(error)
            log.error(f"The server must be restarted: {error}")
        elif not isinstance(error, TrtgenError):
            log.error("A request failed.", exc_info=error)
        return ApiError.of(error)


async def _body(request: Request) -> bytes:
    # This also keeps web pages out: a browser sends that type only to a server that allows it.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "Send the header Content-Type: application/json.")
    too_large, body = ApiError(413, f"The body is over {MAX_BODY} bytes."), bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return bytes(body)


async def _while_connected(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task, watcher = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


def _event(content: Json) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"
