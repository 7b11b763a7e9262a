"""Turning TensorRT's failures into exceptions.

TensorRT reports a failure by returning None or False, and gives the cause in a line of its log.
"""

import threading
from functools import cache
from typing import Any

from trtgen.backends.tensorrt.flavour import library, version
from trtgen.errors import TrtgenError
from trtgen.reporting import log

CURE = (
    "Run `trtgen doctor` to check the install against the GPU. If memory ran out, free some, "
    'or lower max_batch. device="cpu" works without TensorRT.'
)


class Rejected(TrtgenError):
    """A call into TensorRT failed."""

    def __str__(self) -> str:
        return f"{self.args[0]}\n{CURE}"


class _LoggedErrors(threading.local):
    """The errors that TensorRT has logged in this thread since the last `checked`."""

    def __init__(self) -> None:
        self.lines: list[str] = []


_logged_errors = _LoggedErrors()


def checked(result: Any, action: str, causes: list[str] | None = None) -> Any:
    """Return a call's result, or raise `Rejected` with `causes`, or else with the logged errors."""
    logged = _logged_errors.lines
    _logged_errors.lines = []
    if result is None or result is False:
        raise Rejected(f"{version()} could not {action}: {' '.join(causes or logged)}")
    return result


@cache
def logger() -> Any:
    """Return our ILogger. TensorRT keeps the first that it gets for the life of the process."""
    base = library().ILogger

    class Logger(base):  # type: ignore[misc, valid-type]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(base.ERROR):
                _logged_errors.lines.append(message)
            if int(severity) <= int(base.WARNING):
                log.debug("TensorRT: %s", message)

    return Logger()
