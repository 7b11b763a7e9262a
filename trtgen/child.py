"""Running trtgen's functions in fresh Python processes.

All children that exchange messages with their parent use one protocol. The two share a socket,
each message is prefixed with its length, and the child exits as soon as the socket closes.
`start_child` and `Parent` are the two ends. `Worker` builds remote function calls on them.
"""

import logging.handlers
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import IO, Any, Generic, TypeVar

from trtgen.errors import TrtgenError

T = TypeVar("T")

log = logging.getLogger("trtgen")  # Importing trtgen.reporting would slow the start of a child.

HEADER_BYTES = 4  # A message's header is its length.


class ChildDied(TrtgenError):
    """A child process ended before it answered."""


def frame(message: bytes | bytearray | memoryview) -> bytes:
    """Return a message as it is written to the socket."""
    return len(message).to_bytes(HEADER_BYTES) + message


def read_message(stream: IO[bytes]) -> bytes:
    """Wait for the next message. Raise EOFError if the other process is gone."""
    with suppress(ConnectionError):
        header = stream.read(HEADER_BYTES)
        length = int.from_bytes(header)
        message = stream.read(length)
        if len(header) == HEADER_BYTES and len(message) == length:
            return message
    raise EOFError


def start_child(
    main: Callable[..., None],
    *arguments: str,
    variables: Mapping[str, str] = {},
    output: IO[bytes] | None = None,
) -> "tuple[subprocess.Popen[bytes], socket.socket]":
    """Run `main(descriptor, *arguments)` in a child, which opens a `Parent` on it.

    Return the process and this end of the socket. The child gets the environment `variables` too,
    and prints to `output`, or else where this process does.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.set_inheritable(True)
        is_posix = os.name == "posix"
        process = subprocess.Popen(
            [*_command(main), str(theirs.fileno()), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=_environment(variables),
            close_fds=is_posix,
            pass_fds=[theirs.fileno()] if is_posix else (),
        )
    return process, ours


class Parent(Generic[T]):
    """A child's end of the socket.

    A thread puts what `read` returns into `messages`, and ends the process when the parent is gone.
    """

    def __init__(self, descriptor: str, read: Callable[[IO[bytes]], T]) -> None:
        self.messages = SimpleQueue[T]()
        self._read = read
        self._socket = socket.socket(fileno=int(descriptor))
        self._socket.set_inheritable(False)
        threading.Thread(target=self._receive_until_closed, daemon=True).start()

    def send(self, message: bytes | bytearray | memoryview) -> None:
        """Send a message. This blocks while the socket is full of earlier ones."""
        with suppress(OSError):
            self._socket.sendall(frame(message))

    def _receive_until_closed(self) -> None:
        with suppress(EOFError, OSError), self._socket.makefile("rb") as stream:
            while True:
                self.messages.put(self._read(stream))
        os._exit(0)


class Worker:
    """A child that calls the functions it is sent, one at a time. It cannot import torch.

    The child gets the environment `variables`. If it crashes, the error's message ends with the
    advice in `cure`.
    """

    def __init__(self, variables: Mapping[str, str] = {}, cure: str = "") -> None:
        self._cure = cure
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self.process, self._socket = start_child(
            _answer_calls, variables=variables, output=self._output
        )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float | None = None) -> T:
        """Return `function(*arguments)`, as computed by the child. Its warnings are logged here.

        A TrtgenError that the function raises is raised here. After `timeout` seconds, the child
        is killed and TimeoutError is raised. If the child ends otherwise, ChildDied is raised.
        """
        request = frame(pickle.dumps((function, arguments)))
        try:
            self._socket.settimeout(timeout)
            self._socket.sendall(request)
            with self._socket.makefile("rb") as stream:
                reply = read_message(stream)
        except TimeoutError:
            self.close()
            raise
        except (EOFError, OSError):
            raise ChildDied(self._cause_of_death()) from None

        result: T
        result, error, warnings = pickle.loads(reply)
        for warning in warnings:
            log.warning(warning)
        if error:
            raise error
        return result

    def close(self) -> None:
        """Kill the child. A call that another thread is waiting for raises ChildDied."""
        self.process.kill()
        self.process.wait()
        self._socket.close()
        self._output.close()

    def _cause_of_death(self) -> str:
        status = self.process.wait()
        printed = b""
        with suppress(ValueError):  # Another thread has closed this worker.
            self._output.seek(0)
            printed = self._output.read()
        cause = failure(subprocess.CompletedProcess([], status, stderr=printed))
        return cause if status == 1 else f"{cause}\n{self._cure}"


def with_transformers(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that imports transformers, without importing that into this process.

    transformers imports torch if it can, which takes many seconds and 700 MiB that are never freed.
    """
    if "transformers" in sys.modules:
        return function(*arguments)
    with closing(Worker({"TRANSFORMERS_VERBOSITY": "error"})) as worker:
        return worker.call(function, *arguments)


def run_in_child(
    function: Callable[..., None],
    *arguments: str,
    under: Sequence[str] = (),
    timeout: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run a function to its end as a command, optionally `under` another, such as a profiler.

    If the function raises a TrtgenError, the child prints only its message and exits with 1.
    """
    command = [*under, *_command(function), *arguments]
    return subprocess.run(
        command, input=b"", capture_output=True, env=_environment({}), timeout=timeout
    )


def failure(child: subprocess.CompletedProcess[bytes]) -> str:
    """Explain why a child failed, from its exit status and the end of what it printed."""
    message = child.stderr.decode(errors="replace").strip()[-2000:]
    if child.returncode == 1:
        return message
    return f"It died with status {child.returncode}. {message}"


def _answer_calls(descriptor: str) -> None:
    """The main function of a Worker's child."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    parent = Parent(descriptor, read_message)
    logged = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    log.addHandler(logged)
    while True:
        function, arguments = pickle.loads(parent.messages.get())
        result = error = None
        try:
            result = function(*arguments)
        except TrtgenError as raised:
            error = raised
        warnings = [record.getMessage() for record in logged.buffer]
        logged.flush()
        parent.send(pickle.dumps((result, error, warnings)))


def _command(function: Callable[..., None]) -> list[str]:
    script = (
        f"import sys, trtgen.errors, {function.__module__} as module\n"
        f"try: module.{function.__name__}(*sys.argv[1:])\n"
        "except trtgen.errors.TrtgenError as error: sys.exit(str(error))"
    )
    return [sys.executable, "-P", "-c", script]


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
