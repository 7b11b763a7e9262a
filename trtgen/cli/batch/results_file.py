"""The file that `generate` writes its results to, and resuming one that a run left behind."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from trtgen.cli.batch.entry import Entry
from trtgen.cli.batch.formatting import LINE_START, Outcome, as_json_lines
from trtgen.errors import TrtgenError


class ResultsFile:
    """A file with a line for each answer, in the order of `entries`. It is locked until `close`.

    What the file already holds is not changed before the first `write`.
    """

    def __init__(self, path: Path, entries: list[Entry], resume: bool) -> None:
        self._path = path
        self.num_done = 0  # The number of leading entries whose lines are all in the file.
        self.num_failed = 0  # The number of those entries that have an error.
        self._incomplete_from: int | None = None  # The offset of lines that a kill cut short.

        with self._naming_the_file():
            # A stream is a pipe, /dev/null or the like.
            is_stream = path.exists() and not path.is_file()
            self._file = path.open("ab") if is_stream else path.open("a+b")
            try:
                if not is_stream:
                    self._claim(entries, resume)
            except BaseException:
                self.close()
                raise

    def write(self, entry: Entry, outcomes: list[Outcome]) -> None:
        with self._naming_the_file():
            if self._incomplete_from is not None:
                self._file.truncate(self._incomplete_from)
                self._incomplete_from = None
            self._file.write(as_json_lines(entry, outcomes).encode())
            self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # Closing would repeat the error of a failed `write`.
            self._file.close()

    def _claim(self, entries: list[Entry], resume: bool) -> None:
        """Lock the file, and then find out how far an earlier run got."""
        if not lock_descriptor(self._file.fileno(), blocking=False):
            raise TrtgenError(f"Another run is writing to {self._path}. Wait until it ends.")
        if not self._path.stat().st_size:
            return
        if not resume:
            raise TrtgenError(f"{self._path} exists. Pass --resume to go on with it, or delete it.")
        self._file.seek(0)
        self._incomplete_from = self._count_done(entries)

    def _count_done(self, entries: list[Entry]) -> int:
        """Count the entries whose lines are all in the file, and return where those lines end."""
        end_of_done = 0
        answers: list[dict[str, Any]] = []  # The lines read so far for the next entry.
        for number, line in enumerate(self._file, 1):
            if not line.strip():
                continue
            if self.num_done == len(entries):
                raise self._mismatch(number, "any line")
            if _is_cut_short(line):
                break
            entry = entries[self.num_done]
            fields = _parse_object(line)
            same_input = "input" in fields and fields["input"] == entry.given
            if not same_input or fields.get("index") != entry.answer_index(len(answers)):
                raise self._mismatch(number, entry.place)
            answers.append(fields)
            if len(answers) == entry.num_answers:
                self.num_done += 1
                self.num_failed += any("error" in answer for answer in answers)
                end_of_done = self._file.tell()
                answers = []
        return end_of_done

    def _mismatch(self, line_number: int, place: str) -> TrtgenError:
        return TrtgenError(
            f"Line {line_number} of {self._path} is not a result for {place} of the input, "
            "with this n. Resume with the input and the options of the first run."
        )

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrtgenError(f"Cannot write {self._path}: {error}") from error


def _is_cut_short(line: bytes) -> bool:
    """Whether the line is the start of a result, as opposed to the last line of another file."""
    return not line.endswith(b"\n") and line.startswith(LINE_START.encode()[: len(line)])


def _parse_object(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
