"""A response on its way to the client. Generating never waits for the client to read."""

import asyncio
from collections import deque

from starlette.types import Send

from trtgen.serve.admission import MemoryLease

MAX_WRITE_BYTES = 256 * 2**10  # Other tasks get a turn after each write.
CLIENT_CLOSED_REQUEST = 499  # This is nginx's status for a client that left before the answer.


class Outbox:
    """One task puts the pieces of a response here, and another sends them with `drain`."""

    def __init__(self, memory: MemoryLease) -> None:
        self.is_started = False
        self._status = CLIENT_CLOSED_REQUEST
        self._headers: list[tuple[bytes, bytes]] = []
        self._memory = memory
        self._pieces = deque[bytes | bytearray | memoryview]()
        self._changed = asyncio.Event()
        self._is_closed = False

    def start(self, status: int, headers: dict[str, str]) -> None:
        self.is_started = True
        self._status = status
        self._headers = [(name.encode(), value.encode()) for name, value in headers.items()]

    def put(self, data: bytes | bytearray) -> None:
        self._memory.add(len(data))
        self._pieces.append(data)
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def drain(self, send: Send) -> None:
        """Send the response as it is put here, until it is closed."""
        await self._changed.wait()
        await send(
            {"type": "http.response.start", "status": self._status, "headers": self._headers}
        )
        while True:
            body = self._take()
            has_more = bool(self._pieces) or not self._is_closed
            await send({"type": "http.response.body", "body": body, "more_body": has_more})
            self._memory.add(-len(body))
            if not has_more:
                return
            if self._pieces or self._is_closed:
                await asyncio.sleep(0)
            else:
                self._changed.clear()
                await self._changed.wait()

    def _take(self) -> bytes:
        """Remove and return the bytes of the next write."""
        body = bytearray()
        while self._pieces and len(body) < MAX_WRITE_BYTES:
            room = MAX_WRITE_BYTES - len(body)
            piece = self._pieces.popleft()
            if len(piece) > room:
                view = memoryview(piece)
                piece = view[:room]
                self._pieces.appendleft(view[room:])
            body += piece
        return bytes(body)
