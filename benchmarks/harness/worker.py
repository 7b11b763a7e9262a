"""An object in a process of its own, so that a crash costs only that object's results."""

import math
import pkgutil
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

from harness.processes import Python, kill_tree


class Failed(Exception):
    """A peer could not give a result. The benchmark notes the message and goes on."""


class Worker:
    """Starts a child that calls `factory`, a "module:name", and then the methods of its result."""

    def __init__(self, factory: str, *arguments: Any, python: Python | None = None) -> None:
        self.timeout = math.inf  # The most seconds to wait for each answer.
        self._factory = factory
        self._arguments = arguments
        self._python = python or Python()
        self._start()

    def wait(self) -> None:
        """Wait until the object is made. After `close` or a failure, it is made again."""
        if self._pipe.closed:
            self._start()
        if not self._is_made:
            self.receive()
            self._is_made = True

    def has_answered(self) -> bool:
        """Tell whether `receive` would return or raise at once."""
        return self._pipe.poll() or self.process.poll() is not None

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: Any) -> None:
        """Start a call, whose result `receive` returns."""
        self.wait()
        with suppress(OSError):  # The child has died, which `receive` reports.
            self._pipe.send((method, arguments))

    def receive(self) -> Any:
        try:
            answer = self._next_answer()
        except (EOFError, OSError):
            answer = Failed(f"Its process died with status {self.process.wait()}.")
        if isinstance(answer, Failed):
            self.close()
            raise answer
        return answer

    def close(self) -> None:
        kill_tree(self.process)
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        self._pipe, childs_end = Pipe()
        with childs_end:
            descriptor = childs_end.fileno()
            script = f"import harness.worker as worker; worker.serve({descriptor})"
            # What libraries print goes to standard error, and so stays out of the tables.
            self.process = self._python.start(
                "-c", script, pass_fds=[descriptor], stdout=sys.__stderr__
            )
        self._is_made = False
        self._pipe.send((self._factory, self._arguments))

    def _next_answer(self) -> Any:
        deadline = time.monotonic() + self.timeout
        while not self._pipe.poll(1):
            if self.process.poll() is not None:  # A child of its own may hold the pipe open.
                raise EOFError
            if time.monotonic() > deadline:
                return Failed(f"It gave no answer in {self.timeout:g} seconds.")
        return self._pipe.recv()


def serve(descriptor: int) -> None:
    """Make the object in the child, and answer the parent's calls."""
    pipe = Connection(descriptor)
    try:
        factory, arguments = pipe.recv()
        target = pkgutil.resolve_name(factory)(*arguments)
        pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(target, method)(*arguments))
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failed(describe_error(error)))
        pipe.poll(None)  # The parent ends this process together with its children.


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]
