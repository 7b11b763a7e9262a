"""`trtgen chat`: a conversation in the terminal."""

import sys
from typing import Annotated, Any

import typer
from typer import Option

from trtgen.cli.flags import ChatFlags, LoadSettings, Model, SamplingFlags
from trtgen.cli.output import print_stream
from trtgen.generator import Generator
from trtgen.reporting import log


def chat(
    engine: Model,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    *,
    settings: LoadSettings,
    options: SamplingFlags,
    chat_options: ChatFlags,
) -> None:
    """Chat with a model. /clear forgets the conversation, Ctrl-C drops an answer, Ctrl-D leaves."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    messages = opening
    given: dict[str, Any] = {**options, **chat_options}
    with Generator(engine, **settings) as generator:
        generator.stream([*opening, {"role": "user", "content": ""}], **given)  # only checks them
        while True:
            typer.echo("> ", nl=False, err=True)
            if not (typed := sys.stdin.buffer.readline()):
                return
            line = typed.decode("utf-8-sig", "surrogateescape")  # bad bytes are refused below
            if line.strip() == "/clear":
                messages = opening
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line.strip()}]
                try:
                    answer = print_stream(generator.stream(asked, **given))
                    messages = [*asked, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    print()
                except ValueError as error:
                    log.error(f"{error} /clear starts a new conversation.")
