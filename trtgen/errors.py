"""The errors that trtgen raises on purpose."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from trtgen.outputs import Result


class TrtgenError(Exception):
    """Something failed for a known reason, which the message gives."""


class ArgumentError(TrtgenError, ValueError):
    """The caller passed a value that cannot be used."""


class FieldError(ArgumentError):
    """A field of a request's body, or of a line in a prompt file, cannot be used."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field = field

    def __str__(self) -> str:
        return str(self.args[1])


class PromptTooLong(ArgumentError):
    """A prompt does not fit in the engine's context."""


class DamagedEngine(TrtgenError):
    """A file of an engine folder is not as its build wrote it."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause.rstrip(".")

    def __str__(self) -> str:
        return f"{self.path} is damaged ({self.cause}). Build it again, or restore it from a copy."


class DeviceError(TrtgenError):
    """The GPU or its driver failed. After most such failures, only a new process can use it."""


class BatchError(TrtgenError):
    """Some prompts of a list failed. `results` has a result or an error for each prompt."""

    def __init__(self, results: Sequence[Result | TrtgenError]) -> None:
        super().__init__(results)
        self.results = list(results)

    def __str__(self) -> str:
        first, *others = (
            index for index, outcome in enumerate(self.results) if isinstance(outcome, TrtgenError)
        )
        also = f" So did those at {', '.join(map(str, others))}." if others else ""
        return (
            f"The prompt at index {first} failed.{also} {self.results[first]} "
            "This error's `results` has the outcome of each prompt."
        )


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an int, or refuse it by name unless it lies in `low..high`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of {low} or more" if high is None else f"from {low} to {high}"
    raise ArgumentError(f"{name} must be a whole number {bounds}, not {value!r:.80}.")
