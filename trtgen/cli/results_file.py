"""The file that `generate` writes its results to, and going on with one that a run left behind."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from trtgen.cli.output import json_lines
from trtgen.cli.prompt_file import Entry
from trtgen.errors import TrtgenError
from trtgen.outputs import Result


class ResultsFile:
    """A line for each answer, in the order of `entries`. Nothing is written before `open`."""

    def __init__(self, path: Path, entries: list[Entry], resume: bool) -> None:
        self._path = path
        self.done = self.failed = 0  # entries that have all their lines, and those with an error
        self._size = 0  # of those lines
        with self._naming_errors():
            if path.is_file() and path.stat().st_size:
                if not resume:
                    raise TrtgenError(
                        f"{path} exists. Pass --resume to go on with it, or delete it."
                    )
                with path.open("rb") as file:
                    self._read(file, entries)

    @contextmanager
    def open(self) -> Iterator[None]:
        with self._naming_errors(), self._path.open("ab") as self._file:
            if self._path.stat().st_size > self._size:
                self._file.truncate(self._size)
            yield

    def write(self, entry: Entry, outcomes: list[Result | TrtgenError]) -> None:
        self._file.write(json_lines(entry, outcomes).encode())
        self._file.flush()

    def _read(self, file: BinaryIO, entries: list[Entry]) -> None:
        """A kill may have cut the last entry's lines short."""
        lines: list[Any] = []
        for number, line in enumerate(file, 1):
            if line.strip():
                entry = entries[self.done] if self.done < len(entries) else None
                if (
                    entry
                    and not line.endswith(b"\n")
                    and line.startswith(b'{"input": '[: len(line)])
                ):
                    return
                lines.append(fields := _fields(line))
                if (
                    not entry
                    or fields.get("input", ...) != entry.given
                    or (fields.get("index") != (len(lines) - 1 if "n" in entry.options else None))
                ):
                    raise TrtgenError(
                        f"Line {number} of {self._path} is not a result for "
                        f"{entry.place if entry else 'any line'} of the input, with this n. "
                        "Resume with the input and the options of the first run."
                    )
                if len(lines) == entry.options.get("n", 1):
                    self.failed += any("error" in fields for fields in lines)
                    self.done, self._size, lines = self.done + 1, file.tell(), []

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrtgenError(f"Cannot write {self._path}: {error}") from error


def _fields(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
