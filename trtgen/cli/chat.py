"""`trtgen chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from typer import Option

import trtgen
from trtgen.cli.flags import ChatFlags, LoadSettings, Model, SamplingFlags
from trtgen.cli.output import print_stream, write_stdout
from trtgen.reporting import log

HELP = """\
/clear  Forget the conversation.
/exit   Leave. So does Ctrl-D.
/help   Show this list.
Ctrl-C drops an answer. Every other line goes to the model."""


def chat(
    engine: Model,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    *,
    settings: LoadSettings,
    sampling_options: SamplingFlags,
    chat_options: ChatFlags,
) -> None:
    """Chat with a model. Type /help for the commands of a chat."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    options = sampling_options | chat_options
    with trtgen.Generator(engine, **settings) as generator:
        # A stream that is never read runs nothing, but it refuses bad options before a user types.
        generator.stream([*opening, {"role": "user", "content": ""}], **options)
        log.info("Type /help for help, or /exit to leave.")

        history = opening
        for line in _typed_lines():
            if line == "/exit":
                return
            if line == "/help":
                typer.echo(HELP, err=True)
            elif line == "/clear":
                history = opening
            elif line:
                messages = [*history, {"role": "user", "content": line}]
                try:
                    answer = print_stream(generator.stream(messages, **options))
                    history = [*messages, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    write_stdout("\n")
                except ValueError as error:
                    log.error(f"{error} /clear starts a new conversation.")


def _typed_lines() -> Iterator[str]:
    """Ask for lines until the input ends. Bytes that are no UTF-8 are left for the tokenizer."""
    while True:
        typer.echo("> ", nl=False, err=True)
        typed = sys.stdin.buffer.readline()
        if not typed:
            return
        yield typed.decode("utf-8-sig", "surrogateescape").strip()
