"""Running one of trtgen's functions in a fresh Python process."""

import logging.handlers
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trtgen.errors import TrtgenError
from trtgen.reporting import log

T = TypeVar("T")


def run_in_child(
    function: Callable[..., None],
    *arguments: str,
    stdin: bytes = b"",
    variables: Mapping[str, str] = {},
    under: Sequence[str] = (),
    timeout: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """The child ends with status 1 and the message alone if `function` raises a TrtgenError."""
    script = (
        f"import sys, trtgen, {function.__module__} as module\n"
        f"try: module.{function.__name__}(*sys.argv[1:])\n"
        "except trtgen.TrtgenError as error: sys.exit(str(error))"
    )
    return subprocess.run(
        [*under, sys.executable, "-P", "-c", script, *arguments],
        input=stdin,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables},
        timeout=timeout,
    )


def failure(child: subprocess.CompletedProcess[bytes]) -> str:
    """Why a child failed."""
    message = child.stderr.decode(errors="replace").strip()[-2000:]
    return (
        message if child.returncode == 1 else f"It died with status {child.returncode}. {message}"
    )


def with_transformers(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that imports transformers, without keeping that in this process.

    transformers imports torch if it can, which takes many seconds and 700 MiB for good.
    """
    if "transformers" in sys.modules:
        return function(*arguments)
    child = run_in_child(
        _call_without_torch,
        stdin=pickle.dumps((function, arguments)),
        variables={"TRANSFORMERS_VERBOSITY": "error"},
    )
    if child.returncode:
        raise TrtgenError(failure(child))
    result: T
    result, warnings = pickle.loads(child.stdout)
    for warning in warnings:
        log.warning(warning)
    return result


def _call_without_torch() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    answer, sys.stdout = sys.stdout.buffer, sys.stderr
    log.addHandler(logged := logging.handlers.BufferingHandler(sys.maxsize))
    function, arguments = pickle.load(sys.stdin.buffer)
    result = function(*arguments)
    pickle.dump((result, [record.getMessage() for record in logged.buffer]), answer)
    answer.flush()
