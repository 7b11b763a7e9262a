"""Reading many prompts from a file or standard input."""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trtgen.cli.batch import line_options
from trtgen.cli.batch.entry import Entry
from trtgen.cli.flags import InputFormat
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.reporting import log

FORMATS: dict[str, InputFormat] = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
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
IMAGE_FIELDS = "image", "images", "image_url", "image_path"  # Data sets have such fields.
INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}  # A logit_bias may hold them.

# Editors add these characters unseen, and a model gets other tokens for them. The user may also
# mean them.
LOOKALIKES: dict[str, Callable[[str], bool]] = {
    "ends in a space or tab": lambda text: text.endswith((" ", "\t")),
    "has a no-break space": lambda text: "\xa0" in text,
    "has a decomposed character": lambda text: not unicodedata.is_normalized("NFC", text),
}


def read_prompts(path: Path | None, input_format: InputFormat | None = None) -> list[Entry]:
    """Read the file, or standard input. Without `input_format`, the file's extension decides.

    A fault of the whole input is raised. A bad line or item becomes an entry with an `error`.
    """
    name = str(path or "Standard input")
    extension = path.suffix.lower() if path else ""
    if not input_format and extension in TABLES:
        raise TrtgenError(f"{name} is {TABLES[extension]}, which trtgen does not read. {SAVE_AS}")
    input_format = input_format or FORMATS.get(extension)

    text = _read_text(path, name)
    numbered = enumerate(text.split("\n"), 1)
    lines = {f"Line {number}": line for number, line in numbered if line.strip()}
    if input_format == "json" and lines:
        items = enumerate(_parse_array(text, name), 1)
        entries = [_json_entry(f"Item {number}", item) for number, item in items]
    elif input_format == "jsonl":
        if len(lines) > 1 and _is_array_or_object(text):
            raise TrtgenError(f"{name} is one JSON value on many lines. Pass --input-format json.")
        entries = [_json_line_entry(place, line) for place, line in lines.items()]
    else:
        entries = [Entry(place, given=line, prompt=line) for place, line in lines.items()]

    if not entries:
        raise TrtgenError(f"{name} holds no prompts.")
    if not input_format:
        _check_is_plain_text(text, entries[0].given, name)
    _note_lookalikes(entries)
    _note_fields(entries)
    return entries


def _read_text(path: Path | None, name: str) -> str:
    try:
        text = (path.read_bytes() if path else sys.stdin.buffer.read()).decode()
    except UnicodeDecodeError as error:
        raise TrtgenError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except OSError as error:
        raise TrtgenError(f"Cannot read {name}: {error}") from error
    if "\0" in text:
        raise TrtgenError(f"{name} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    text = re.sub(r"\r\n?", "\n", text)
    return re.sub("(?m)^\ufeff+", "", text)  # Files that were joined have a BOM each.


def _parse(text: str, name: str, constants: Mapping[str, float] = INFINITIES) -> Any:
    """Parse JSON. NaN, which stands for a missing value, and other unlisted constants give None."""
    try:
        return json.loads(text, parse_constant=constants.get)
    except (ValueError, RecursionError) as error:
        # For a single line, json's "line 1" would contradict the line's number in the file.
        reason = error if "\n" in text else getattr(error, "msg", error)
        raise ArgumentError(f"{name} is not JSON: {reason}.") from error


def _parse_array(text: str, name: str) -> list[Any]:
    hint = "For JSON Lines, pass --input-format jsonl."
    try:
        items = _parse(text, name)
    except ArgumentError as error:
        raise TrtgenError(f"{error} {hint}") from error
    if not isinstance(items, list):
        raise TrtgenError(f'{name} must hold an array of prompts, such as ["A", "B"]. {hint}')
    return items


def _is_array_or_object(text: str) -> bool:
    try:
        return isinstance(_parse(text, "It"), list | dict)
    except ArgumentError:
        return False


def _json_line_entry(place: str, line: str) -> Entry:
    try:
        item = _parse(line, "It")
    except ArgumentError as error:
        return Entry(place, given=line, prompt=None, error=str(error))
    return _json_entry(place, item)


def _json_entry(place: str, item: Any) -> Entry:
    # The result repeats the item in strict JSON, which has no infinities.
    given = _parse(json.dumps(item), place, constants={})
    if not isinstance(item, dict):
        return Entry(place, given, prompt=item)
    try:
        prompt, options = line_options.prompt_and_options(item)
    except ArgumentError as error:
        return Entry(place, given, prompt=None, error=str(error))
    return Entry(place, given, prompt, options)


def _check_is_plain_text(text: str, first_line: str, name: str) -> None:
    """Refuse JSON or a table that came through a pipe, or in a file with another extension."""
    if _is_array_or_object(text) or _is_array_or_object(first_line):
        raise TrtgenError(f"{name} looks like JSON. Pass --input-format json or jsonl. {OR_TEXT}")
    if TABLE_HEADER.search(first_line):
        raise TrtgenError(f"{name} starts with the header of a table. {SAVE_AS} {OR_TEXT}")


def _note_lookalikes(entries: list[Entry]) -> None:
    """Warn once for each kind of character in `LOOKALIKES` that a prompt has."""
    texts = [entry for entry in entries if isinstance(entry.prompt, str)]
    for description, is_in in LOOKALIKES.items():
        places = [entry.place for entry in texts if is_in(entry.prompt)]
        if places:
            others = f" (and {len(places) - 1} more)" if len(places) > 1 else ""
            log.warning(f"{places[0]}{others} {description}, which stays in the prompt.")


def _note_fields(entries: list[Entry]) -> None:
    """Say which fields act as options, as a data set may use such a name for something else."""
    as_options = set[str]()
    as_data = set[str]()
    for entry in entries:
        line = entry.given
        if entry.error or not isinstance(line, dict) or line_options.is_openai_request(line):
            continue
        names = {name for name, value in line.items() if value is not None}
        as_options |= names & line_options.BARE_OPTION_NAMES
        as_data |= names & {"choices", *IMAGE_FIELDS}
        options = line.get("options")
        if options and isinstance(options, dict) and not line_options.options_object(line):
            as_data.add("options")
    if as_options:
        log.warning(f"These fields of the input set options: {', '.join(sorted(as_options))}.")
    if "choices" in as_data:
        log.warning(
            'The field "choices" is taken as your own data. To constrain an answer, write '
            '"options": {"choices": [...]}.'
        )
    if fields := as_data.intersection(IMAGE_FIELDS):
        log.warning(
            f'The field "{min(fields)}" is taken as your own data, and the model does not see it. '
            'Put {"type": "image", "image": PATH} into the content of a message.'
        )
    if "options" in as_data:
        log.warning('An "options" object that names no option is taken as your own data.')
