"""Running one of trtgen's functions in a fresh Python process."""

import logging.handlers
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar

from trtgen.errors import TrtgenError
from trtgen.reporting import log

T = TypeVar("T")


def run_in_child(
    function: Callable[..., None],
    *arguments: str,
    under: Sequence[str] = (),
    timeout: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """The child ends with status 1 and the message alone if `function` raises a TrtgenError."""
    command = [*under, *_command(function), *arguments]
    return subprocess.run(
        command, input=b"", capture_output=True, env=_environment({}), timeout=timeout
    )


def start_child(
    function: Callable[..., None], *arguments: str, **options: Any
) -> "subprocess.Popen[bytes]":
    """`options` are those of Popen."""
    return subprocess.Popen([*_command(function), *arguments], env=_environment({}), **options)


def failure(child: subprocess.CompletedProcess[bytes]) -> str:
    """Why a child failed."""
    message = child.stderr.decode(errors="replace").strip()[-2000:]
    return (
        message if child.returncode == 1 else f"It died with status {child.returncode}. {message}"
    )


class Worker:
    """A child that calls the functions it is sent, one after another. It cannot import torch."""

    def __init__(self, variables: Mapping[str, str], cure: str = "") -> None:
        self._errors, self._cure = tempfile.TemporaryFile(), cure  # noqa: SIM115 (see `close`)
        self._child = subprocess.Popen(
            _command(_serve),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=_environment(variables),
        )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        child = self._child
        assert child.stdin and child.stdout
        result: T
        try:
            child.stdin.write(pickle.dumps((function, arguments)))
            child.stdin.flush()
            result, warnings = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = child.wait()
            self._errors.seek(0)
            cause = failure(subprocess.CompletedProcess([], status, stderr=self._errors.read()))
            raise TrtgenError(cause if status == 1 else f"{cause}\n{self._cure}") from None
        for warning in warnings:
            log.warning(warning)
        return result

    def close(self) -> None:
        with self._errors, suppress(OSError), self._child:
            self._child.kill()


def with_transformers(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that imports transformers, without keeping that in this process.

    transformers imports torch if it can, which takes many seconds and 700 MiB for good.
    """
    if "transformers" in sys.modules:
        return function(*arguments)
    with closing(Worker({"TRANSFORMERS_VERBOSITY": "error"})) as worker:
        return worker.call(function, *arguments)


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the results
    log.addHandler(logged := logging.handlers.BufferingHandler(sys.maxsize))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        result = function(*arguments)
        pickle.dump((result, [record.getMessage() for record in logged.buffer]), results)
        results.flush()
        logged.flush()


def _command(function: Callable[..., None]) -> list[str]:
    script = (
        f"import sys, trtgen, {function.__module__} as module\n"
        f"try: module.{function.__name__}(*sys.argv[1:])\n"
        "except trtgen.TrtgenError as error: sys.exit(str(error))"
    )
    return [sys.executable, "-P", "-c", script]


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
