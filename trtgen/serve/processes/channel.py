"""The asyncio end of the socket to a child process. trtgen/child.py has the protocol."""

import asyncio
import logging
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Self

from trtgen.child import HEADER_BYTES, Parent, frame, start_child
from trtgen.reporting import log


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

    def send(self, message: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> bytes:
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


def connect_to_front_end(descriptor: str, log_level: str) -> Parent:
    """Set up a child of the server, and return its end of the socket."""
    # A terminal or systemd signals all processes at once, but open requests still need this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    log.addHandler(logging.StreamHandler())
    log.setLevel(int(log_level))
    return Parent(descriptor)
