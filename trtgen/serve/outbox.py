"""A response on its way out. Generating never waits for the client."""

import asyncio
from collections import deque

from starlette.types import Send

from trtgen.serve import settings
from trtgen.serve.errors import ApiError
from trtgen.serve.service import Service

PIECE = 256 * 2**10  # the most bytes that are sent before other tasks have a turn


class Holding:
    """The bytes that one request keeps in memory."""

    def __init__(self, service: Service) -> None:
        self._service, self._size = service, 0

    def add(self, size: int) -> None:
        self._size += size
        self._service.held += size

    def check(self) -> None:
        if self._service.held > settings.MAX_HELD and self._size > settings.SMALL:
            message = (
                f"Over {settings.MAX_HELD >> 20} MiB of bodies and unsent responses are waiting. "
                "Try again shortly, or stream a large response and read it as it comes."
            )
            raise ApiError(429, message, code="queue_full")

    def release(self) -> None:
        self.add(-self._size)


class Outbox:
    """What is put here is sent by `drain`, in another task."""

    def __init__(self, holding: Holding) -> None:
        self.headers: list[tuple[bytes, bytes]] = []  # set before the first `put`
        self.status = 200
        self._holding, self._pieces = holding, deque[bytes | bytearray | memoryview]()
        self._changed, self._closed = asyncio.Event(), False

    def put(self, data: bytes | bytearray) -> None:
        self._holding.add(len(data))
        self._pieces.append(data)
        self._changed.set()

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def drain(self, send: Send) -> None:
        await self._changed.wait()
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})
        while True:
            body = self._take()
            more = bool(self._pieces) or not self._closed
            await send({"type": "http.response.body", "body": body, "more_body": more})
            self._holding.add(-len(body))
            if not more:
                return
            if self._pieces or self._closed:
                await asyncio.sleep(0)
            else:
                self._changed.clear()
                await self._changed.wait()

    def _take(self) -> bytes:
        body = bytearray()
        while self._pieces and (room := PIECE - len(body)):
            piece = self._pieces.popleft()
            if len(piece) > room:
                view = memoryview(piece)
                piece = view[:room]
                self._pieces.appendleft(view[room:])
            body += piece
        return bytes(body)
