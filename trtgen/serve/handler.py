"""One POST request, from its body to the last byte of its response."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import Literal, NamedTuple

from msgspec.json import encode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trtgen.serve import limits
from trtgen.serve.admission import MemoryLease
from trtgen.serve.errors import ApiError, openai_error_body
from trtgen.serve.outbox import Outbox
from trtgen.serve.processes.jobs import PrepareJob, StoredIds, ValidateJob
from trtgen.serve.processes.model_client import IndexedChunks, Reader
from trtgen.serve.protocol.body import Json, TokenizerBody
from trtgen.serve.protocol.prompt_tokens import PromptChunk, PromptReader
from trtgen.serve.protocol.request import GenerationBody, PreparedRequest
from trtgen.serve.protocol.response import EMPTY_CHUNK, Generation, Pieces, ResponseBuilder
from trtgen.serve.request_log import RequestRecord, milliseconds
from trtgen.serve.state import ServerState

Ending = Literal["finished", "cancelled", "refused", "failed"]

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # This keeps nginx from holding events back.
}


class Endpoint(NamedTuple):
    """How a route reads its body and writes its response. A TokenizerBody needs no builder."""

    body_type: type[GenerationBody | TokenizerBody]
    builder_type: type[ResponseBuilder] | None = None
    error_body: Callable[[ApiError], Json] = openai_error_body


class RequestHandler(Response):
    """Reads one request, runs it, and sends its response.

    The status goes out with the first token, so an error before that gets its own status.
    """

    def __init__(self, state: ServerState, endpoint: Endpoint, http: Request) -> None:
        super().__init__()
        self._state = state
        self._endpoint = endpoint
        self._client = state.client_of(http)
        self._record = RequestRecord.of(http.scope)
        self._memory = MemoryLease(state.memory)
        self._outbox = Outbox(self._memory)
        self._image_memory = MemoryLease(state.memory)  # This holds the request's decoded pixels.
        self._takes_images = state.model_info.conventions.encoder is not None
        self._generation: Generation | None = None
        self._builder: ResponseBuilder | None = None
        self._first_token_seconds: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(Request(scope, receive)))
        try:
            await self._outbox.drain(send)
        finally:
            answering.cancel()
            await asyncio.wait([answering])
            self._memory.release()

    async def _answer(self, http: Request) -> None:
        """Fill the outbox with a response or an error, unless the client leaves first."""
        ending: Ending = "cancelled"
        watching = None
        try:
            body = await _read_body(http, self._memory, self._max_body_bytes)
            watching = asyncio.create_task(_cancel_on_disconnect(http, asyncio.current_task()))
            prepared = await self._prepare(body)
            del body
            self._memory.release()
            if isinstance(prepared, bytes):
                self._memory.add(len(prepared))
                self._memory.check()
                self._send_whole(200, [prepared])
            else:
                await self._respond(prepared)
            ending = "finished"
        except ClientDisconnect:
            pass
        except Exception as raised:
            error = ApiError.of(raised)
            ending = "failed" if error.status >= 500 else "refused"
            self._send_error(error)
        finally:
            if watching:
                watching.cancel()
            self._image_memory.release()
            self._outbox.close()
            self._report(ending)

    @property
    def _max_body_bytes(self) -> int:
        return limits.MAX_BYTES_WITH_IMAGES if self._takes_images else limits.MAX_BODY_BYTES

    async def _prepare(self, body: bytearray) -> PreparedRequest | bytes:
        state = self._state
        state.check_health()
        # A full server refuses here, before a worker has spent time on the request.
        state.admission.check_room(self._client.queue_key, 1)
        job = PrepareJob(self._endpoint.body_type, body, state.config.name, self._client)
        result = await state.run_job(job)
        if isinstance(result, StoredIds):
            stored = state.store.look_up(self._client.owner, result.ids, self._takes_images)
            self._memory.add(sum(items.num_bytes() for items in stored.values()))
            self._memory.check()
            result = await state.run_job(job._replace(stored=stored))
            assert not isinstance(result, StoredIds)
        return result

    async def _respond(self, prepared: PreparedRequest) -> None:
        state = self._state
        state.check_health()
        assert self._endpoint.builder_type
        self._image_memory.add(sum(each.request.num_pixel_bytes for each in prepared.inputs))
        self._image_memory.check()
        with state.admission.admit(self._client.queue_key, len(prepared.inputs)):
            model_name = prepared.inputs[0].params.adapter or state.config.name
            generation = Generation(model_name, prepared, state.tokenizer, state.spellings)
            builder = self._endpoint.builder_type(generation)
            self._generation = generation
            self._builder = builder
            await self._generate(generation, builder)

        if prepared.streamed:
            for index, each in enumerate(prepared.inputs):
                if not (each.params.max_new_tokens or prepared.echoed_prompts):
                    self._send_events(builder.event(index, EMPTY_CHUNK))
            self._send_events(builder.last_events())
        else:
            pieces: Pieces = []
            for part in builder.whole():
                pieces += part
                await asyncio.sleep(0)
            self._send_whole(200, pieces)
        # The response is stored before its end is sent, so the client's next turn will find it.
        if builder.stored:
            state.store.add(self._client.owner, builder.stored)

    async def _generate(self, generation: Generation, builder: ResponseBuilder) -> None:
        """Run the choices, and pass each chunk to the builder. This is the path of every token."""
        prepared = generation.prepared
        token_times = [0.0] * len(prepared.inputs)  # When each choice had its latest token.
        has_schemas = prepared.inputs[0].schemas is not None
        async with aclosing(self._state.model.generate(self._readers(generation))) as bursts:
            async for chunks in bursts:
                generation.num_completion_tokens += self._time_tokens(chunks, token_times)
                if has_schemas:
                    await self._validate_finished(generation, chunks)
                if prepared.streamed:
                    self._send_events(b"".join([builder.event(i, chunk) for i, chunk in chunks]))
                else:
                    self._memory.add(sum([builder.keep(i, chunk) for i, chunk in chunks]))
                self._memory.check()

    async def _validate_finished(self, generation: Generation, chunks: IndexedChunks) -> None:
        """Validate each choice that ends in this burst, before its finish reason is sent."""
        for index, chunk in chunks:
            output = generation.outputs[index]
            if chunk.finish_reason and output.needs_validation:
                assert output.schemas
                job = ValidateJob(output.schemas, output.text, output.tool_calls)
                await self._state.run_job(job)

    def _readers(self, generation: Generation) -> Iterator[list[Reader]]:
        """Yield the readers of one prompt at a time, so that other tasks get turns in between."""
        prepared = generation.prepared
        for prompt_index, first in enumerate(range(0, len(prepared.inputs), prepared.n)):
            inputs = prepared.inputs[first : first + prepared.n]
            outputs = [
                each.output_processor(generation.tokenizer, self._record.arrival) for each in inputs
            ]
            generation.outputs += outputs
            echoed = prepared.echoed_prompts[prompt_index] if prepared.echoed_prompts else None
            if echoed or inputs[0].params.prompt_logprobs is not None:
                yield [PromptReader(output, echoed) for output in outputs]
            else:
                yield [*outputs]

    def _time_tokens(self, chunks: IndexedChunks, token_times: list[float]) -> int:
        """Add the latency of each generated token to the metrics, and return their number."""
        metrics = self._state.metrics
        now = time.perf_counter()
        num_tokens = 0
        for index, chunk in chunks:
            if type(chunk) is PromptChunk:
                continue
            if token_times[index]:
                metrics.gap.observe(now - token_times[index])
            else:
                seconds = now - self._record.arrival
                metrics.first_token.observe(seconds)
                self._first_token_seconds = self._first_token_seconds or seconds
            token_times[index] = now
            num_tokens += 1
        return num_tokens

    def _send_events(self, events: bytes) -> None:
        if not self._outbox.is_started:
            self._outbox.start(200, STREAM_HEADERS)
        self._outbox.put(events)

    def _send_whole(
        self, status: int, pieces: Pieces, headers: dict[str, str] | None = None
    ) -> None:
        length = sum(map(len, pieces))
        usual = {"content-type": "application/json", "content-length": str(length)}
        self._outbox.start(status, usual | (headers or {}))
        self._memory.release()  # The outbox counts the pieces again.
        for piece in pieces:
            self._outbox.put(piece)

    def _send_error(self, error: ApiError) -> None:
        if error.code:  # The message stays out of the log, as it may quote the prompt.
            self._record.details["error"] = error.code
        if self._builder and self._outbox.is_started:
            self._send_events(self._builder.error_events(error))
        else:
            body = encode(self._endpoint.error_body(error))
            self._send_whole(error.status, [body], error.headers())

    def _report(self, ending: Ending) -> None:
        """Count the request in the metrics, and fill in its line of the log."""
        metrics = self._state.metrics
        details = self._record.details
        metrics.requests.labels(ending).inc()
        details["ending"] = ending
        if not self._generation:
            return
        usage = self._generation.usage()
        outputs = self._generation.outputs
        # Until its first output, a choice's time in the queue is unknown.
        queue_times = [each.stats.queue_seconds for each in outputs if each.stats.queue_seconds]
        metrics.tokens.labels("prompt").inc(usage.num_prompt_tokens)
        metrics.tokens.labels("completion").inc(usage.num_completion_tokens)
        metrics.tokens.labels("cached").inc(sum(each.stats.num_cached_tokens for each in outputs))
        for seconds in queue_times:
            metrics.queue_time.observe(seconds)
        if ending == "finished":
            metrics.request_time.observe(time.perf_counter() - self._record.arrival)

        details["prompt_tokens"] = usage.num_prompt_tokens
        details["cached_tokens"] = usage.num_cached_tokens
        details["completion_tokens"] = usage.num_completion_tokens
        if queue_times:
            details["queue_ms"] = milliseconds(min(queue_times))
        if self._first_token_seconds:
            details["first_token_ms"] = milliseconds(self._first_token_seconds)
        # A slow client may keep this handler alive for long, and it needs only the outbox now.
        self._generation = self._builder = None


async def _read_body(http: Request, memory: MemoryLease, max_bytes: int) -> bytearray:
    # This also keeps web pages out, as a browser sends that type only to a server that allows it.
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "Send the header Content-Type: application/json.")
    _check_body_size(int(http.headers.get("content-length", 0)), max_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for piece in http.stream():
                body += piece
                _check_body_size(len(body), max_bytes)
                memory.add(len(piece))
                memory.check()
    except TimeoutError:
        message = f"The body did not arrive within {limits.BODY_SECONDS} seconds."
        raise ApiError(408, message) from None
    return body


def _check_body_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise ApiError(413, f"The body is over {max_bytes} bytes.")


async def _cancel_on_disconnect(http: Request, task: "asyncio.Task[None] | None") -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
    assert task
    task.cancel()
