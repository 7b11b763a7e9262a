"""An object in a process of its own, so that a crash costs only that object's results."""

import math
import os
import pkgutil
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

BENCHMARKS = Path(__file__).parents[1]


class Failed(Exception):
    pass


class Python(NamedTuple):
    """Which interpreter runs a worker."""

    program: str = sys.executable
    variables: Mapping[str, str] = {}

    def start(self, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
        paths = str(BENCHMARKS.parent), str(BENCHMARKS), os.getenv("PYTHONPATH")
        variables = {**os.environ, **self.variables}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return subprocess.Popen([self.program, "-P", *arguments], env=variables, **options)


class Worker:
    """The parent's end. The child starts to run `make`, a "module:name", at once."""

    def __init__(self, make: str, *arguments: Any, python: Python | None = None) -> None:
        self._job, self._python = (make, arguments), python or Python()
        self.patience = math.inf  # seconds for each answer
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            script = f"import harness.worker as worker; worker.serve({theirs.fileno()})"
            # Libraries' chatter stays out of the tables.
            self.process = self._python.start("-c", script, pass_fds=[theirs.fileno()], stdout=2)
        self._made = False
        self._pipe.send(self._job)

    def wait(self) -> None:
        """Until the object is made. If its process has failed, it is made again."""
        if self._pipe.closed:
            self._start()
        if not self._made:
            self.receive()
            self._made = True

    def has_answered(self) -> bool:
        """Or has died."""
        return self._pipe.poll() or self.process.poll() is not None

    def send(self, method: str, *arguments: Any) -> None:
        self.wait()
        with suppress(OSError):  # `receive` says why
            self._pipe.send((method, arguments))

    def receive(self) -> Any:
        end = time.monotonic() + self.patience
        try:
            while not (answered := self._pipe.poll(1)) and time.monotonic() < end:
                if self.process.poll() is not None:  # a child of its own may hold the pipe open
                    raise EOFError
            late = Failed(f"It gave no answer in {self.patience:g} seconds.")
            answer = self._pipe.recv() if answered else late
        except (EOFError, OSError):
            answer = Failed(f"Its process died with status {self.process.wait()}.")
        if isinstance(answer, Failed):
            self.close()
            raise answer
        return answer

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        kill_tree(self.process)
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def process_tree(pid: int) -> list[psutil.Process]:
    try:
        return [process := psutil.Process(pid), *process.children(recursive=True)]
    except psutil.Error:
        return []


def kill_tree(child: subprocess.Popen[bytes]) -> None:
    """Returns when all have given their memory back, as the next peer needs it."""
    tree = process_tree(child.pid) if child.poll() is None else []
    for process in tree:
        with suppress(psutil.Error):
            process.kill()
    child.wait()
    end = time.monotonic() + 10
    for process in tree[1:]:  # these are not ours to wait for, so they may stay as zombies
        with suppress(psutil.Error):
            while time.monotonic() < end and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                time.sleep(0.01)


def serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    try:
        make, arguments = pipe.recv()
        made, answer = pkgutil.resolve_name(make)(*arguments), None
        while True:
            pipe.send(answer)
            method, arguments = pipe.recv()
            answer = getattr(made, method)(*arguments)
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failed(f"{type(error).__name__}: {error}"[:500]))
        pipe.poll(None)  # the parent ends this process together with its children
