"""One prompt of the input."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trtgen.errors import ArgumentError


class Entry(NamedTuple):
    place: str  # Where the prompt is in the input, such as "Line 3".
    given: Any  # The line's text or JSON value, which its result repeats.
    prompt: Any
    options: Mapping[str, Any] = {}
    error: str | None = None  # Why the prompt cannot run.

    @property
    def num_answers(self) -> int:
        return int(self.options.get("n", 1))

    def answer_index(self, index: int) -> int | None:
        """Return the `index` field of an answer's line. Only an entry with `n` has that field."""
        return index if "n" in self.options else None


def refuse_bad_entries(entries: Iterable[Entry]) -> None:
    """Raise one error that lists every entry which cannot run."""
    problems = [f"{entry.place}: {entry.error}" for entry in entries if entry.error]
    if len(problems) == 1:
        raise ArgumentError(problems[0])
    if problems:
        summary = (
            f"{len(problems)} prompts cannot run, so none was run. "
            "With --keep-going, they are recorded as errors and the others run."
        )
        raise ArgumentError("\n".join([summary, *problems]))
