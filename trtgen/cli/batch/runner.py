"""Running many prompts, and reporting each one's outcomes in the order of the input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from logging import LogRecord
from typing import Any

from trtgen.cli.batch.entry import Entry, refuse_bad_entries
from trtgen.cli.batch.formatting import Outcome
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.generator import Generator, check_prompt, outcomes_of
from trtgen.inputs.images import PART_TYPES
from trtgen.inputs.tokenizer import Prompt, is_batch
from trtgen.reporting import log, progress

Write = Callable[[Entry, list[Outcome]], None]


def run_entries(
    generator: Generator,
    entries: list[Entry],
    write: Write,
    *,
    keep_going: bool,
    show_progress: bool,
) -> int:
    """Run the entries, call `write` for each, and return how many of them failed.

    All prompts are checked before the first runs. A bad one stops the run, unless `keep_going`.
    """
    with _without_repeated_warnings():
        total = len(entries) if show_progress else 0
        is_slow = any(_has_images(entry.prompt) for entry in entries)
        checked = _check_all(generator, progress(entries, "Checking", total if is_slow else 0))
        if not keep_going:
            refuse_bad_entries(entry for entry, _ in checked)

        num_failed = 0
        for entry, outcomes in progress(_generate_all(generator, checked), "Generating", total):
            errors = [outcome for outcome in outcomes if isinstance(outcome, TrtgenError)]
            if errors:
                num_failed += 1
                log.error(f"{entry.place}: {errors[0]}")
            write(entry, outcomes)
    return num_failed


def _check_all(generator: Generator, entries: Iterable[Entry]) -> list[tuple[Entry, Prompt]]:
    """Pair each entry with the prompt to submit, or with None if its images are read again."""
    shared_ints: dict[int, int] = {}
    checked: list[tuple[Entry, Prompt]] = []
    for entry in entries:
        entry, token_ids = _check(generator, entry)
        if _has_images(entry.prompt):  # The pixels of all entries would not fit in memory.
            checked.append((entry, None))
        elif entry.options.get("suffix"):  # Filling in the middle needs the prompt as a text.
            checked.append((entry, entry.prompt))
        else:
            # One int object for each token id saves most of a large file's memory. The list is
            # changed in place, as a chat's list also carries how its answer is parsed.
            token_ids[:] = map(shared_ints.setdefault, token_ids, token_ids)
            checked.append((entry, token_ids))
    return checked


def _check(generator: Generator, entry: Entry) -> tuple[Entry, list[int]]:
    """Return the entry and its token ids. An entry that is refused gets an `error`."""
    if entry.error:
        return entry, []
    try:
        if is_batch(entry.prompt):
            raise ArgumentError("It must hold one prompt, and not a list of them.")
        return entry, check_prompt(generator, {"prompt": entry.prompt}, entry.options)
    except TrtgenError as error:
        return entry._replace(error=str(error)), []


def _has_images(prompt: Prompt) -> bool:
    """Tell whether a prompt, which may be any JSON, is a chat with an image."""
    messages = _objects_in(prompt)
    parts = (part for message in messages for part in _objects_in(message.get("content")))
    return any(part.get("type") in PART_TYPES for part in parts)


def _objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _generate_all(
    generator: Generator, checked: list[tuple[Entry, Prompt]]
) -> Iterator[tuple[Entry, list[Outcome]]]:
    unreported = deque[Entry]()

    def requests() -> Iterator[Prompt]:
        for entry, prompt in checked:
            if prompt is None:  # A file may have changed since its check, and then fails here.
                entry, prompt = _check(generator, entry)
            unreported.append(entry)
            if not entry.error:
                yield {"prompt": prompt, **entry.options}

    def refused() -> Iterator[tuple[Entry, list[Outcome]]]:
        while unreported and (error := unreported[0].error):
            entry = unreported.popleft()
            yield entry, [ArgumentError(error) for _ in range(entry.num_answers)]

    outcomes = outcomes_of(generator, requests())
    for first in outcomes:
        yield from refused()
        entry = unreported.popleft()
        yield entry, [first, *islice(outcomes, entry.num_answers - 1)]
    yield from refused()


@contextmanager
def _without_repeated_warnings() -> Iterator[None]:
    """Log each message once, as every prompt would give the same warning about its options."""
    seen = set[str]()

    def is_new(record: LogRecord) -> bool:
        message = record.getMessage()
        if message in seen:
            return False
        seen.add(message)
        return True

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
