"""uvicorn's HTTP connection, with the limits that it lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trtgen.serve import settings
from trtgen.serve.service import Service


class Connection(HttpToolsProtocol):
    """`idle` has those that wait for a request, the oldest first.

    An exception in one of the parser's callbacks, `on_...`, gives a 400 and closes the connection.
    """

    def __init__(
        self, service: Service, idle: "dict[Connection, asyncio.TimerHandle]", **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._most, self._idle = service.places + settings.SPARE_CONNECTIONS, idle
        self._unread: asyncio.TimerHandle | None = None
        self._header_bytes = self._chunks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte starts `pause_writing`
        self._expect_request(settings.HEADER_SECONDS)
        if len(self.connections) > self._most:
            next(iter(self._idle))._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_expecting()
        self.resume_writing()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > settings.MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too long.")

    def on_header(self, name: bytes, value: bytes) -> None:
        _check(len(self.headers) < settings.MAX_HEADERS)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        _check(len(self.pipeline) < settings.MAX_PIPELINED)
        self._header_bytes = self._chunks = 0
        self._stop_expecting()
        super().on_headers_complete()

    def on_chunk_header(self) -> None:
        self._chunks += 1
        _check(self._chunks <= settings.MAX_BODY_CHUNKS)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._expect_request(settings.IDLE_SECONDS + settings.HEADER_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread = self.loop.call_later(settings.UNREAD_SECONDS, self._abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread:
            self._unread.cancel()

    def _expect_request(self, seconds: float) -> None:
        self._idle[self] = self.loop.call_later(seconds, self._abort)

    def _stop_expecting(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _abort(self) -> None:
        self._stop_expecting()
        self.transport.abort()


def _check(within_limit: bool) -> None:
    if not within_limit:
        raise ValueError("The request is past a limit.")
