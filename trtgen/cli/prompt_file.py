"""Many prompts from a file or standard input, one on each line."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.generator import Generator
from trtgen.outputs import Result
from trtgen.reporting import log, progress
from trtgen.sampling_params import GivenParams
from trtgen.text.tokenizer import is_batch

BATCHES_AT_ONCE = 8  # more keep the rows fuller, and fewer give results sooner


class Line(NamedTuple):
    number: int
    given: Any  # the line's text or JSON value
    prompt: Any


def read_lines(path: Path | None, as_json: bool) -> list[Line]:
    name = path or "Standard input"
    try:
        text = (path.read_bytes() if path else sys.stdin.buffer.read()).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TrtgenError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except OSError as error:
        raise TrtgenError(f"Cannot read {name}: {error}") from error
    if "\0" in text:
        raise TrtgenError(f"{name} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    lines = [
        _parse(number, line) if as_json else Line(number, line, line)
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)
        if line.strip()
    ]
    if not lines:
        raise TrtgenError(f"{name} holds no prompts.")
    if not as_json and lines[0].given.startswith('{"'):
        log.warning(f"{name} is read as plain text. For JSON Lines, pass --input-format jsonl.")
    return lines


def _parse(number: int, line: str) -> Line:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise TrtgenError(f"Line {number} is not JSON: {getattr(error, 'msg', error)}.") from error
    if not isinstance(given, dict):
        return Line(number, given, given)
    if len(keys := given.keys() & {"prompt", "messages"}) != 1:
        raise TrtgenError(f'Line {number} needs either "prompt" or "messages".')
    if options := given.keys() & GivenParams.__annotations__:
        raise TrtgenError(f"Line {number} sets {min(options)}. Give options on the command line.")
    if "messages" in keys and not isinstance(given["messages"], list):
        raise TrtgenError(f'Line {number} needs a list as its "messages".')
    return Line(number, given, given[keys.pop()])


def complete(
    generator: Generator, lines: list[Line], options: GivenParams
) -> Iterator[tuple[Line, Result]]:
    """Results in the order of the lines. A bad line is refused before any is run."""
    generator.stream([0], **options)  # a stream that is not read only checks its arguments
    quiet: GivenParams = {**options, "temperature": 0}  # else each line repeats a warning
    for line in lines:
        try:
            if is_batch(line.prompt):
                raise ArgumentError("It must hold one prompt, and not a list of them.")
            generator.stream(line.prompt, **quiet)
        except TrtgenError as error:
            raise ArgumentError(f"Line {line.number}: {error}") from error
    size = BATCHES_AT_ONCE * generator.max_batch
    groups = ([line.prompt for line in lines[n : n + size]] for n in range(0, len(lines), size))
    results = (result for group in groups for result in generator.generate(group, **options))
    yield from progress(zip(lines, results, strict=True), "Generating", len(lines))


def to_json(given: Any, result: Result) -> str:
    fields = ("text", "finish_reason", "prompt_tokens", "token_ids")
    return json.dumps({"input": given} | {name: getattr(result, name) for name in fields})
