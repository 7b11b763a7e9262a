"""`trtgen generate`: one prompt as a stream, or many from a file."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trtgen.cli.flags import LoadSettings, Model
from trtgen.cli.output import print_json, print_stream, print_text
from trtgen.cli.prompt_file import Entry, Format, read_prompts
from trtgen.errors import ArgumentError, BatchError, TrtgenError
from trtgen.generator import Generator
from trtgen.outputs import Result
from trtgen.reporting import log, progress
from trtgen.sampling_params import GivenParams
from trtgen.text.tokenizer import is_batch

BATCHES_AT_ONCE = 8  # more keep the batch fuller, and fewer give results sooner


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
    *,
    settings: LoadSettings,
    options: GivenParams,
) -> None:
    """Continue a prompt. Options default to the checkpoint's generation config."""
    if prompt is not None and (file or input_format):
        raise TrtgenError("Give either a prompt, or a file or standard input to read prompts from.")
    if prompt is None and file is None and (not sys.stdin or sys.stdin.isatty()):
        raise TrtgenError("Give a prompt, name a file with --file, or pipe prompts in.")
    entries = read_prompts(file, input_format) if prompt is None else []
    with Generator(engine, **settings) as generator:
        if entries:
            _print_all(generator, entries, options, jsonl)
        elif jsonl:
            print_json(prompt, generator.generate(prompt, **options))
        else:
            print_stream(generator.stream(prompt, **options))


def _print_all(
    generator: Generator, entries: list[Entry], options: GivenParams, jsonl: bool
) -> None:
    _check(generator, entries, options)
    outcomes = zip(entries, _outcomes(generator, entries, options), strict=True)
    failures = 0
    for entry, outcome in progress(outcomes, "Generating", len(entries)):
        if isinstance(outcome, TrtgenError):
            failures += 1
            log.error(f"{entry.place}: {outcome}")
        if jsonl:
            print_json(entry.given, outcome)
        elif isinstance(outcome, Result):
            print_text(outcome, under=entry if len(entries) > 1 else None)
    if failures:
        raise TrtgenError(f"{failures} of {len(entries)} prompts failed.")


def _check(generator: Generator, entries: list[Entry], options: GivenParams) -> None:
    """A bad prompt is refused before any is run."""
    generator.stream([0], **options)  # a stream that is not read only checks its arguments
    quiet: GivenParams = {**options, "temperature": 0}  # else each prompt repeats a warning
    for entry in entries:
        try:
            if is_batch(entry.prompt):
                raise ArgumentError("It must hold one prompt, and not a list of them.")
            generator.stream(entry.prompt, **quiet)
        except TrtgenError as error:
            raise ArgumentError(f"{entry.place}: {error}") from error


def _outcomes(
    generator: Generator, entries: list[Entry], options: GivenParams
) -> Iterator[Result | TrtgenError]:
    size = BATCHES_AT_ONCE * generator.max_batch
    for start in range(0, len(entries), size):
        try:
            prompts = [entry.prompt for entry in entries[start : start + size]]
            yield from generator.generate(prompts, **options)
        except BatchError as error:
            yield from error.results
