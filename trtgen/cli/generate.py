"""`trtgen generate`: one prompt as a stream, or many from a file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from logging import LogRecord
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtgen.cli.flags import ChatFlags, LoadSettings, Model, SamplingFlags
from trtgen.cli.output import json_lines, print_stream, print_text
from trtgen.cli.prompt_file import Entry, Format, read_prompts
from trtgen.cli.results_file import ResultsFile
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.generator import Generator, check_prompt, outcomes_of
from trtgen.inputs.tokenizer import Prompt, is_batch
from trtgen.outputs import Result
from trtgen.reporting import log, progress


def generate(
    engine: Model,
    prompt: Annotated[
        str | None, Argument(help="The text to continue. Without it, each prompt of the input.")
    ] = None,
    file: Annotated[Path | None, Option(help="The input. Default: standard input.")] = None,
    input_format: Annotated[
        Format | None, Option(help="Default: by the file's extension, else text.")
    ] = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Write JSON Lines.")] = False,
    output: Annotated[Path | None, Option(help="Write JSON Lines to this file.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Skip the prompts whose results the output has.")
    ] = False,
    chat: Annotated[bool, Option("--chat", help="Send each text as a user's message.")] = False,
    system: Annotated[str | None, Option(help="With --chat, a system message before it.")] = None,
    suffix: Annotated[str | None, Option(help="Fill in the middle, before this text.")] = None,
    n: Annotated[int | None, Option("--n", min=1, help="Answers for each prompt.")] = None,
    *,
    settings: LoadSettings,
    options: SamplingFlags,
    chat_options: ChatFlags,
) -> None:
    """Continue a prompt. Options default to the checkpoint's generation config."""
    if prompt is not None and (file or input_format):
        raise TrtgenError("Give either a prompt, or a file or standard input to read prompts from.")
    if prompt is None and file is None and (not sys.stdin or sys.stdin.isatty()):
        raise TrtgenError("Give a prompt, name a file with --file, or pipe prompts in.")
    if resume and not output:
        raise TrtgenError("--resume needs --output, the file of results to go on with.")
    if system is not None and not chat:
        raise TrtgenError("--system needs --chat.")
    given: dict[str, Any] = {**options, **chat_options, "suffix": suffix, "n": n}
    shared = {name: value for name, value in given.items() if value is not None}
    read = read_prompts(file, input_format) if prompt is None else [Entry("Prompt", prompt, prompt)]
    entries = [entry._replace(options={**shared, **entry.options}) for entry in read]
    if chat:
        entries = [_as_chat(entry, system) for entry in entries]
    results = ResultsFile(output, entries, resume) if output else None

    with Generator(engine, **settings) as generator, _without_repeats():
        if prompt is not None and not (jsonl or output or n):
            print_stream(generator.stream(entries[0].prompt, **shared))
        else:
            check_prompt(generator, [0], options)
            _run(generator, entries, jsonl, results, with_bar=prompt is None)


@contextmanager
def _without_repeats() -> Iterator[None]:
    """Every prompt would give the same warning about its options."""
    seen = set[str]()

    def is_new(record: LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _as_chat(entry: Entry, system: str | None) -> Entry:
    """A conversation's own system message wins over the flag."""
    prompt = entry.prompt
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    match prompt:
        case [{"role": role}, *_] if role != "system" and system is not None:
            prompt = [{"role": "system", "content": system}, *prompt]
    return entry._replace(prompt=prompt)


def _run(
    generator: Generator,
    entries: list[Entry],
    jsonl: bool,
    results: ResultsFile | None,
    with_bar: bool,
) -> None:
    left, failures = (entries[results.done :], results.failed) if results else (entries, 0)
    if len(left) < len(entries):
        log.info(f"{len(entries) - len(left)} of {len(entries)} prompts are done already.")
    ids: dict[int, int] = {}
    answered = _answered(generator, left, [_tokenized(generator, entry, ids) for entry in left])
    with results.open() if results else nullcontext():
        for entry, outcomes in progress(answered, "Generating", len(left) * with_bar):
            if errors := [outcome for outcome in outcomes if isinstance(outcome, TrtgenError)]:
                failures += 1
                log.error(f"{entry.place}: {errors[0]}")
            if results:
                results.write(entry, outcomes)
            elif jsonl:
                print(json_lines(entry, outcomes), end="", flush=True)
            else:
                for result in (outcome for outcome in outcomes if isinstance(outcome, Result)):
                    print_text(result, under=entry if entries[1:] or outcomes[1:] else None)
    if failures:
        raise TrtgenError(f"{failures} of {len(entries)} prompts failed.")


def _tokenized(generator: Generator, entry: Entry, ids: dict[int, int]) -> Prompt:
    """A bad prompt is refused before any is run. To save memory, all share the ints in `ids`."""
    try:
        if is_batch(entry.prompt):
            raise ArgumentError("It must hold one prompt, and not a list of them.")
        tokens = check_prompt(generator, {"prompt": entry.prompt}, entry.options)
    except TrtgenError as error:
        raise ArgumentError(f"{entry.place}: {error}") from error
    tokens[:] = map(ids.setdefault, tokens, tokens)
    return entry.prompt if entry.options.get("suffix") else tokens  # a suffix needs a text


def _answered(
    generator: Generator, entries: list[Entry], prompts: list[Prompt]
) -> Iterator[tuple[Entry, list[Result | TrtgenError]]]:
    requests = ({"prompt": p, **e.options} for p, e in zip(prompts, entries, strict=True))
    outcomes = outcomes_of(generator, requests)
    for entry in entries:
        yield entry, list(islice(outcomes, entry.options.get("n", 1)))
