"""Running many prompts, and reporting each one's outcomes in the order of the input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from logging import LogRecord

from trtgen.cli.batch.entry import Entry, refuse_bad_entries
from trtgen.cli.batch.formatting import Outcome
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.generator import Generator, check_prompt, outcomes_of
from trtgen.inputs.chat_template import ChatIds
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
        checked = _tokenize_all(generator, entries)
        if not keep_going:
            refuse_bad_entries(entry for entry, _ in checked)

        num_failed = 0
        total = len(entries) if show_progress else 0
        for entry, outcomes in progress(_generate_all(generator, checked), "Generating", total):
            errors = [outcome for outcome in outcomes if isinstance(outcome, TrtgenError)]
            if errors:
                num_failed += 1
                log.error(f"{entry.place}: {errors[0]}")
            write(entry, outcomes)
    return num_failed


def _tokenize_all(generator: Generator, entries: list[Entry]) -> list[tuple[Entry, Prompt]]:
    """Pair each entry with the prompt to submit. An entry that is refused gets an `error`."""
    shared_ints: dict[int, int] = {}
    checked = []
    for entry in entries:
        prompt: Prompt = []
        if not entry.error:
            try:
                prompt = _tokenize(generator, entry, shared_ints)
            except TrtgenError as error:
                entry = entry._replace(error=str(error))
        checked.append((entry, prompt))
    return checked


def _tokenize(generator: Generator, entry: Entry, shared_ints: dict[int, int]) -> Prompt:
    if is_batch(entry.prompt):
        raise ArgumentError("It must hold one prompt, and not a list of them.")
    token_ids = check_prompt(generator, {"prompt": entry.prompt}, entry.options)
    if entry.options.get("suffix"):  # Filling in the middle needs the prompt as a text.
        return entry.prompt
    if isinstance(token_ids, ChatIds) and token_ids.crops:  # All pixels would not fit in memory.
        return entry.prompt
    # One int object for each token id saves most of a large file's memory. The list is changed in
    # place, as a chat's list also carries how its answer is parsed.
    token_ids[:] = map(shared_ints.setdefault, token_ids, token_ids)
    return token_ids


def _generate_all(
    generator: Generator, checked: list[tuple[Entry, Prompt]]
) -> Iterator[tuple[Entry, list[Outcome]]]:
    requests = ({"prompt": prompt, **entry.options} for entry, prompt in checked if not entry.error)
    outcomes = outcomes_of(generator, requests)
    for entry, _ in checked:
        if entry.error:
            yield entry, [ArgumentError(entry.error) for _ in range(entry.num_answers)]
        else:
            yield entry, list(islice(outcomes, entry.num_answers))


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
