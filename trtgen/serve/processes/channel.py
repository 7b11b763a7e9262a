"""The asyncio end of the socket to a child process. trtgen/child.py has the protocol."""

import asyncio
import logging
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Any, Self

from trtgen.child import HEADER_BYTES, Parent, start_child
from trtgen.reporting import log
from trtgen.serve.processes.pickled import Buffer, Pickled

PIECE_BYTES = 256 * 2**10


class Child:
    """A child process of the front end."""

    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.process = process
        self._reader = reader
        self._writer = writer

    @classmethod
    async def start(cls, main: Callable[[str, str], None]) -> Self:
        """Run `main` in a new process. It must pass its arguments to `connect_to_front_end`."""
        process, connection = start_child(main, str(log.getEffectiveLevel()))
        reader, writer = await asyncio.open_connection(sock=connection)
        return cls(process, reader, writer)

    def send(self, value: Any) -> None:
        pieces: list[Buffer] = []
        for message in Pickled.of(value).messages():
            pieces += len(message).to_bytes(HEADER_BYTES), message
        if not self._writer.is_closing():
            self._writer.writelines(pieces)

    async def receive(self) -> Any:
        """Wait for the next value of `send_to_front_end`. Raise EOFError as `receive_bytes`."""
        num_messages = int.from_bytes(await self.receive_bytes())
        data, *buffers = [await self._receive_in_pieces() for _ in range(num_messages)]
        return Pickled(data, buffers).load()

    async def receive_bytes(self) -> bytes:
        """Wait for the next message. Raise EOFError if the process has ended."""
        try:
            header = await self._reader.readexactly(HEADER_BYTES)
            return await self._reader.readexactly(int.from_bytes(header))
        except OSError as error:
            raise EOFError from error

    def kill(self) -> None:
        self.process.kill()
        self._writer.close()
        threading.Thread(target=self.process.wait, daemon=True).start()

    async def _receive_in_pieces(self) -> bytearray:
        """Wait for a message that may be large. `readexactly` would copy all of it at its end."""
        message = bytearray()
        try:
            length = int.from_bytes(await self._reader.readexactly(HEADER_BYTES))
            while len(message) < length:
                message += await self._reader.readexactly(min(length - len(message), PIECE_BYTES))
        except OSError as error:
            raise EOFError from error
        return message


def connect_to_front_end(descriptor: str, log_level: str) -> Parent[Pickled]:
    """Set up a child of the server, and return its end of the socket."""
    # A terminal or systemd signals all processes at once, but open requests still need this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    log.addHandler(logging.StreamHandler())
    log.setLevel(int(log_level))
    return Parent(descriptor, Pickled.read)


def send_to_front_end(parent: Parent[Pickled], value: Any) -> None:
    """Send a value for `Child.receive`. If it cannot be pickled, nothing is sent."""
    for message in Pickled.of(value).messages():
        parent.send(message)
