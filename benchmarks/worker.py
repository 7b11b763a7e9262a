"""An object in a process of its own, so that a crash costs only that object's results."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class Failed(Exception):
    pass


class Worker:
    """The parent's end. The child starts to run `make(*arguments)` at once."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._job = make, arguments
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *self._job))
        self.process.start()
        self._made = False
        theirs.close()

    def wait(self) -> None:
        """Until the object is made. If its process has failed, it is made again."""
        if self._pipe.closed:
            self._start()
        if not self._made:
            self._receive()
            self._made = True

    def call(self, method: str, *arguments: Any) -> Any:
        self.wait()
        with suppress(OSError):  # `_receive` says why
            self._pipe.send((method, arguments))
        return self._receive()

    def close(self) -> None:
        self._pipe.close()
        self.process.join(1)
        self.process.kill()
        self.process.join()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            answer = Failed(f"Its process died with status {self.process.exitcode}.")
        if isinstance(answer, Failed):
            self.close()
            raise answer
        return answer


def _serve(pipe: Connection, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.dup2(2, 1)  # libraries' chatter stays out of the table
    try:
        made, answer = make(*arguments), None
        while True:
            pipe.send(answer)
            method, arguments = pipe.recv()
            answer = getattr(made, method)(*arguments)
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failed(f"{type(error).__name__}: {error}"[:500]))
