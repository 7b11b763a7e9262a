"""uvicorn's HTTP connection, with the limits that it lacks."""

import asyncio
from typing import Any

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trtgen.serve import limits


class LimitedConnection(HttpToolsProtocol):
    """A connection that is closed when its client is too slow or sends too much.

    All connections share `idle`, which has those that wait for a request, oldest first, each with
    the timer that will close it. The oldest gives way when there are over `max_connections`.
    """

    def __init__(
        self,
        max_connections: int,
        idle: "dict[LimitedConnection, asyncio.TimerHandle]",
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self.parser = _NoUpgradeParser(self)
        self._max_connections = max_connections
        self._idle = idle
        self._unread_timer: asyncio.TimerHandle | None = None
        self._num_header_bytes = 0
        self._num_chunks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any unsent byte now leads to `pause_writing`.
        self._start_idle_timer(limits.HEADER_SECONDS)
        if len(self.connections) > self._max_connections:
            oldest = next(iter(self._idle))
            oldest._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_idle_timer()
        self.resume_writing()

    def data_received(self, data: bytes | memoryview) -> None:
        self._num_header_bytes += len(data)
        super().data_received(data)
        if self._num_header_bytes > limits.MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too long.")

    def on_header(self, name: bytes, value: bytes) -> None:
        _refuse_unless(len(self.headers) < limits.MAX_HEADERS)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            # The parser will call `parse_without_upgrade`, and only that second pass starts the
            # request. CONNECT counts as an upgrade even without the header, so it would repeat.
            _refuse_unless(self.parser.get_method() != b"CONNECT")
            return
        _refuse_unless(len(self.pipeline) < limits.MAX_PIPELINED_REQUESTS)
        self._num_header_bytes = 0
        self._num_chunks = 0
        self._cancel_idle_timer()
        super().on_headers_complete()

    def on_chunk_header(self) -> None:
        self._num_chunks += 1
        _refuse_unless(self._num_chunks <= limits.MAX_BODY_CHUNKS)

    def on_body(self, body: bytes) -> None:
        self._num_header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def parse_without_upgrade(self, rest: bytes) -> None:
        """Parse the current request again without its Upgrade header, and then what follows it."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        self.parser = _NoUpgradeParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"", rest]))

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._start_idle_timer(limits.IDLE_SECONDS + limits.HEADER_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(limits.UNREAD_SECONDS, self._abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()

    def _start_idle_timer(self, seconds: float) -> None:
        self._idle[self] = self.loop.call_later(seconds, self._abort)

    def _cancel_idle_timer(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _abort(self) -> None:
        self._cancel_idle_timer()
        self.transport.abort()


class _NoUpgradeParser(HttpRequestParser):
    """A parser that reads a request with an Upgrade header as a plain HTTP/1.1 request.

    httptools stops after the headers of such a request, so its body would be lost. Some clients,
    such as `curl --http2`, send "Upgrade: h2c" to offer HTTP/2.
    """

    def __init__(self, connection: LimitedConnection) -> None:
        super().__init__(connection)
        self._connection = connection
        # As in uvicorn's own parser, bytes after a request with "Connection: close" are ignored.
        self.set_dangerous_leniencies(lenient_data_after_close=True)

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except HttpParserUpgrade as upgrade:
            (end_of_headers,) = upgrade.args
            self._connection.parse_without_upgrade(data[end_of_headers:])


def _refuse_unless(is_within_limit: bool) -> None:
    """Refuse the request by raising an exception, unless a condition holds.

    uvicorn answers an exception in a parser's callback with a 400, and closes the connection.
    """
    if not is_within_limit:
        raise ValueError("The request is past a limit.")
