"""Reading many prompts from a file or standard input."""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trtgen.cli.line_options import line_options
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.inputs.messages import check_conversation
from trtgen.reporting import log

Format = Literal["text", "json", "jsonl"]

FORMATS: dict[str, Format] = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
TABLES = {
    ".csv": "a CSV table",
    **dict.fromkeys((".tsv", ".tab"), "a TSV table"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"), "a spreadsheet"),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "a table"),
}
TABLE_HEADER = re.compile(r'(^|[,;\t])"?prompts?"?([,;\t]|$)', re.IGNORECASE)
SAVE_AS = (
    "Save the prompts as text with one on each line (.txt), as a JSON array (.json) "
    "or as JSON Lines (.jsonl)."
)
OR_TEXT = "If each line is a prompt as it stands, pass --input-format text."
INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}  # as Python writes a logit_bias
LOOKALIKES: dict[str, Callable[[str], bool]] = {
    "ends in a space or tab": lambda text: text.endswith((" ", "\t")),
    "has a no-break space": lambda text: "\xa0" in text,
    "has a decomposed character": lambda text: not unicodedata.is_normalized("NFC", text),
}


class Entry(NamedTuple):
    place: str  # such as "Line 3"
    given: Any  # its text or JSON value
    prompt: Any
    options: Mapping[str, Any] = {}


def read_prompts(path: Path | None, form: Format | None = None) -> list[Entry]:
    """Without `form`, the file's extension decides."""
    name, extension = str(path or "Standard input"), path.suffix.lower() if path else ""
    if not form and extension in TABLES:
        raise TrtgenError(f"{name} is {TABLES[extension]}, which trtgen does not read. {SAVE_AS}")
    text, form = _read(path, name), form or FORMATS.get(extension)
    lines = {f"Line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    if form == "json" and lines:
        entries = [_entry(f"Item {n}", item) for n, item in enumerate(_array(text, name), 1)]
    elif form == "jsonl":
        if len(lines) > 1 and _is_structure(text):
            raise TrtgenError(f"{name} is one JSON value on many lines. Pass --input-format json.")
        entries = [_entry(place, _parse(line, place)) for place, line in lines.items()]
    else:
        entries = [Entry(place, line, line) for place, line in lines.items()]
    if not entries:
        raise TrtgenError(f"{name} holds no prompts.")
    if not form:
        _check_plain(text, entries[0].given, name)
    _note_lookalikes(entries)
    return entries


def _read(path: Path | None, name: str) -> str:
    try:
        text = (path.read_bytes() if path else sys.stdin.buffer.read()).decode()
    except UnicodeDecodeError as error:
        raise TrtgenError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except OSError as error:
        raise TrtgenError(f"Cannot read {name}: {error}") from error
    if "\0" in text:
        raise TrtgenError(f"{name} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    text = re.sub(r"\r\n?", "\n", text)
    return re.sub("(?m)^\ufeff+", "", text)  # files that were joined have a BOM each


def _check_plain(text: str, first_line: str, name: str) -> None:
    """JSON or a table that came through a pipe or under another name must not run as raw lines."""
    if _is_structure(text) or _is_structure(first_line):
        raise TrtgenError(f"{name} looks like JSON. Pass --input-format json or jsonl. {OR_TEXT}")
    if TABLE_HEADER.search(first_line):
        raise TrtgenError(f"{name} starts with the header of a table. {SAVE_AS} {OR_TEXT}")


def _note_lookalikes(entries: list[Entry]) -> None:
    """Editors add these unseen, and a model gets other tokens for them. They may also be meant."""
    for words, found in LOOKALIKES.items():
        if places := [e.place for e in entries if isinstance(e.prompt, str) and found(e.prompt)]:
            others = f" (and {len(places) - 1} more)" if places[1:] else ""
            log.warning(f"{places[0]}{others} {words}, which stays in the prompt.")


def _is_structure(text: str) -> bool:
    try:
        return isinstance(_parse(text, "It"), list | dict)
    except TrtgenError:
        return False


def _parse(text: str, place: str, constants: Mapping[str, float] = INFINITIES) -> Any:
    """NaN, which stands for a missing value, becomes null. So does any other that is not given."""
    try:
        return json.loads(text, parse_constant=constants.get)
    except (ValueError, RecursionError) as error:
        reason = error if "\n" in text else getattr(error, "msg", error)
        raise TrtgenError(f"{place} is not JSON: {reason}.") from error


def _array(text: str, name: str) -> list[Any]:
    hint = "For JSON Lines, pass --input-format jsonl."
    try:
        items = _parse(text, name)
    except TrtgenError as error:
        raise TrtgenError(f"{error} {hint}") from error
    if not isinstance(items, list):
        raise TrtgenError(f'{name} must hold an array of prompts, such as ["A", "B"]. {hint}')
    return items


def _entry(place: str, given: Any) -> Entry:
    repeated = _parse(json.dumps(given), place, constants={})  # the output is strict JSON
    if not isinstance(given, dict):
        return Entry(place, repeated, given)
    if len(keys := given.keys() & {"prompt", "messages"}) != 1:
        raise TrtgenError(f'{place} needs either "prompt" or "messages".')
    try:
        if "messages" in keys:
            check_conversation(given["messages"])
        return Entry(place, repeated, given[keys.pop()], line_options(given))
    except ArgumentError as error:
        raise ArgumentError(f"{place}: {error}") from error
