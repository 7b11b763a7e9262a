"""Giving each request an id and a line in the log. The log never has a prompt or an answer."""

import logging
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtgen.reporting import log
from trtgen.serve.config import LogLevel

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
MAX_WAITING_LINES = 10_000
WRITE_SECONDS = 0.1  # A line waits this long for others to be written with it.
POLLED_PATHS = "/health", "/metrics"  # Their lines are for debugging only, unless they fail.
# An id of any other form is replaced, so that a client cannot write into the log or a header.
REQUEST_ID = re.compile(r"[\w.:@/=+-]{1,128}", re.ASCII)
ANTHROPIC_ID_HEADER = "request-id"
ID_HEADERS = "x-request-id", ANTHROPIC_ID_HEADER

request_log = log.getChild("requests")


@dataclass
class RequestRecord:
    """What the log says of a request. The handler of a request to generate adds `details`."""

    id: str
    arrival: float = field(default_factory=time.perf_counter)
    status: int = 500
    details: dict[str, object] = field(default_factory=dict)

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        record: RequestRecord = scope["trtgen.record"]
        return record


class RequestLogMiddleware:
    """Logs each request, and puts its id into all of the response's `id_headers`."""

    def __init__(self, app: ASGIApp, id_headers: Sequence[str]) -> None:
        self._app = app
        self._id_headers = [name.encode() for name in id_headers]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given_id = Headers(scope=scope).get("x-request-id", "")
        record = RequestRecord(given_id if REQUEST_ID.fullmatch(given_id) else uuid.uuid4().hex)
        scope["trtgen.record"] = record

        def send_with_id(message: Message) -> Awaitable[None]:  # A coroutine would slow each token.
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name, record.id.encode()) for name in self._id_headers]
                message["headers"] = [*message.get("headers", ()), *ids]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            _log_request(scope, record)


def _log_request(scope: Scope, record: RequestRecord) -> None:
    is_poll = scope["path"] in POLLED_PATHS and record.status == 200
    level = logging.DEBUG if is_poll else logging.INFO
    if request_log.isEnabledFor(level):
        fields = {"id": record.id, "status": record.status, **record.details}
        fields["total_ms"] = milliseconds(time.perf_counter() - record.arrival)
        pairs = " ".join(f"{name}={value}" for name, value in fields.items())
        request_log.log(level, "%s %s %s", scope["method"], quote(scope["path"][:200]), pairs)


def milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 1)


class BackgroundHandler(logging.Handler):
    """Writes to standard error in a thread, so that a slow reader of the log stalls no stream.

    The oldest lines are dropped while too many are waiting. The standard QueueListener would wake
    its thread for each line, and would keep the process from exiting while nobody reads.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(LOG_FORMAT))
        self._lines = deque[str](maxlen=MAX_WAITING_LINES)
        self._has_lines = threading.Event()
        self._is_closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record))
        self._has_lines.set()

    def close(self) -> None:
        self._is_closing.set()
        self._has_lines.set()
        self._writer.join(timeout=1)
        super().close()

    def _write_until_closed(self) -> None:
        while not self._is_closing.is_set():
            self._has_lines.wait()
            self._is_closing.wait(WRITE_SECONDS)
            self._has_lines.clear()
            self._write_lines()
        self._write_lines()

    def _write_lines(self) -> None:
        """Write the waiting lines.

        This bypasses sys.stderr, whose lock a blocked write would hold at exit.
        """
        lines = [self._lines.popleft() + "\n" for _ in range(len(self._lines))]
        unwritten = "".join(lines).encode(errors="replace")
        with suppress(OSError):
            while unwritten:
                unwritten = unwritten[os.write(2, unwritten) :]


def start_logging(level: LogLevel) -> BackgroundHandler:
    """Make a background handler the only handler of trtgen's log."""
    handler = BackgroundHandler()
    log.handlers[:] = [handler]
    log.setLevel(level.upper())
    return handler
