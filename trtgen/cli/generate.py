"""`trtgen generate`: one prompt as a stream, or many from a file."""

import sys
from collections.abc import Container
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import trtgen
from trtgen.cli.batch.entry import Entry, refuse_bad_entries
from trtgen.cli.chat import read_image_files, user_message
from trtgen.cli.flags import ChatFlags, InputFormat, LoadSettings, Model, SamplingFlags
from trtgen.cli.output import print_stream, write_stdout
from trtgen.errors import TrtgenError
from trtgen.reporting import log


def generate(
    engine: Model,
    prompt: Annotated[
        str | None, Argument(help="The text to continue. Without it, each prompt of the input.")
    ] = None,
    file: Annotated[Path | None, Option(help="The input. Default: standard input.")] = None,
    input_format: Annotated[
        InputFormat | None, Option(help="Default: by the file's extension, else text.")
    ] = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Write JSON Lines.")] = False,
    output: Annotated[Path | None, Option(help="Write JSON Lines to this file.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Skip the prompts whose results the output has.")
    ] = False,
    keep_going: Annotated[
        bool, Option("--keep-going", help="Record bad prompts as errors, and run the others.")
    ] = False,
    chat: Annotated[bool, Option("--chat", help="Send each text as a user's message.")] = False,
    system: Annotated[str | None, Option(help="With --chat, a system message before it.")] = None,
    image: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="With --chat, an image before each text. May be repeated."),
    ] = None,
    suffix: Annotated[str | None, Option(help="Fill in the middle, before this text.")] = None,
    n: Annotated[int | None, Option("--n", min=1, help="Answers for each prompt.")] = None,
    *,
    settings: LoadSettings,
    sampling_options: SamplingFlags,
    chat_options: ChatFlags,
) -> None:
    """Continue a prompt. Options default to the checkpoint's generation config."""
    if resume and not output:
        raise TrtgenError("--resume needs --output, the file of results to go on with.")
    if system is not None and not chat:
        raise TrtgenError("--system needs --chat.")
    if image and not chat:
        raise TrtgenError("--image needs --chat.")
    images = read_image_files(image) if image else []
    given = {**sampling_options, **chat_options, "suffix": suffix, "n": n}
    options = {name: value for name, value in given.items() if value is not None}

    entries = [
        entry._replace(options={**options, **entry.options})
        for entry in _read_entries(prompt, file, input_format, settings.get("adapters") or ())
    ]
    if chat:
        entries = [
            entry._replace(prompt=_as_chat(_with_images(entry, images), system))
            for entry in entries
        ]
    if not keep_going and all(entry.error for entry in entries):
        refuse_bad_entries(entries)  # No line is left for the model to find a fault in.

    if image:
        settings = LoadSettings({"images": True} | settings)

    if prompt is not None and not (jsonl or output or n):
        with trtgen.Generator(engine, **settings) as generator:
            print_stream(generator.stream(entries[0].prompt, **options))
        return
    _generate_many(
        engine,
        settings,
        sampling_options,
        entries,
        jsonl=jsonl,
        output=output,
        resume=resume,
        keep_going=keep_going,
        show_progress=prompt is None,
    )


def _read_entries(
    prompt: str | None,
    file: Path | None,
    input_format: InputFormat | None,
    adapters: Container[str],
) -> list[Entry]:
    if prompt is not None:
        if file or input_format:
            raise TrtgenError(
                "Give either a prompt, or a file or standard input to read prompts from."
            )
        return [Entry("Prompt", given=prompt, prompt=prompt)]
    if file is None and (not sys.stdin or sys.stdin.isatty()):
        raise TrtgenError("Give a prompt, name a file with --file, or pipe prompts in.")

    from trtgen.cli.batch.line_options import adapter_option
    from trtgen.cli.batch.prompt_file import read_prompts

    return [
        entry._replace(options={**adapter_option(entry.given, adapters), **entry.options})
        for entry in read_prompts(file, input_format)
    ]


def _with_images(entry: Entry, images: list[bytes]) -> Any:
    if not images or entry.error:
        return entry.prompt
    if not isinstance(entry.prompt, str):
        raise TrtgenError(f"{entry.place} is no text, so --image has no place in it.")
    return [user_message(entry.prompt, images)]


def _as_chat(prompt: Any, system: str | None) -> Any:
    """Make a text a user's message, and put `system` first unless a system message is there."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    match prompt:
        case [{"role": role}, *_] if role != "system" and system is not None:
            return [{"role": "system", "content": system}, *prompt]
    return prompt


def _generate_many(
    engine: str,
    settings: LoadSettings,
    sampling_options: SamplingFlags,
    entries: list[Entry],
    *,
    jsonl: bool,
    output: Path | None,
    resume: bool,
    keep_going: bool,
    show_progress: bool,
) -> None:
    from trtgen.cli.batch.formatting import Outcome, as_json_lines, as_text
    from trtgen.cli.batch.results_file import ResultsFile
    from trtgen.cli.batch.runner import Write, run_entries
    from trtgen.generator import check_prompt

    def print_outcomes(entry: Entry, outcomes: list[Outcome]) -> None:
        if jsonl:
            write_stdout(as_json_lines(entry, outcomes))
        else:
            several = len(entries) > 1 or len(outcomes) > 1
            write_stdout(as_text(entry, outcomes, with_headings=several))

    write: Write = print_outcomes
    num_done = num_failed = 0
    with ExitStack() as stack:
        if output:  # The file comes first, so that a refusal does not wait for the model to load.
            results = stack.enter_context(closing(ResultsFile(output, entries, resume)))
            write = results.write
            num_done = results.num_done
            num_failed = results.num_failed
        if num_done:
            log.info(f"{num_done} of {len(entries)} prompts are done already.")

        generator = stack.enter_context(trtgen.Generator(engine, **settings))
        check_prompt(generator, [0], sampling_options)  # A bad flag is not blamed on every line.
        num_failed += run_entries(
            generator, entries[num_done:], write, keep_going=keep_going, show_progress=show_progress
        )
    if num_failed:
        raise TrtgenError(f"{num_failed} of {len(entries)} prompts failed.")
