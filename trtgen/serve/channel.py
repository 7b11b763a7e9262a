"""A child process of the front end, and the socket on which the two exchange messages."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Self

from trtgen.child import start_child
from trtgen.reporting import log

LENGTH = 4  # bytes before each message


class Child:
    """The front end's side. The process is a fresh interpreter, and ends when the socket closes."""

    process: "subprocess.Popen[bytes]"
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    @classmethod
    async def start(cls, function: Callable[[str, str], None]) -> Self:
        """`function` passes its arguments on to `Parent`."""
        self, (ours, theirs) = cls(), socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            handed = {"pass_fds": [theirs.fileno()]} if os.name == "posix" else {"close_fds": False}
            arguments = str(theirs.fileno()), str(log.getEffectiveLevel())
            self.process = start_child(function, *arguments, stdin=subprocess.DEVNULL, **handed)
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        return self

    def send(self, message: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.writelines([len(message).to_bytes(LENGTH), message])

    async def receive(self) -> bytes:
        """Raises EOFError if the process has ended."""
        try:
            length = int.from_bytes(await self._reader.readexactly(LENGTH))
            return await self._reader.readexactly(length)
        except OSError as error:
            raise EOFError from error

    def kill(self) -> None:
        self.process.kill()
        self._writer.close()
        threading.Thread(target=self.process.wait, daemon=True).start()


class Parent:
    """The child's side. A thread receives, and ends the process when the front end is gone."""

    def __init__(self, descriptor: str, log_level: str) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # open requests may still need this process
            signal.signal(number, lambda *_: None)
        log.addHandler(logging.StreamHandler())
        log.setLevel(int(log_level))
        self.messages = SimpleQueue[bytes]()
        self._socket = socket.socket(fileno=int(descriptor))
        self._socket.set_inheritable(False)
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, message: bytes) -> None:
        """It waits while the front end is far behind."""
        with suppress(OSError):
            self._socket.sendall(len(message).to_bytes(LENGTH) + message)

    def _receive(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as stream:
            while length := int.from_bytes(stream.read(LENGTH)):
                if len(message := stream.read(length)) == length:
                    self.messages.put(message)
        os._exit(0)
