"""`trtgen chat`: a conversation in the terminal."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import trtgen
from trtgen.cli.flags import ChatFlags, LoadSettings, Model, SamplingFlags
from trtgen.cli.output import print_stream, write_stdout
from trtgen.reporting import log

HELP = """\
/clear       Forget the conversation.
/exit        Leave. So does Ctrl-D.
/help        Show this list.
/image FILE  Add an image to your next message.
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
    opening: list[dict[str, Any]] = (
        [] if system is None else [{"role": "system", "content": system}]
    )
    options = sampling_options | chat_options
    with trtgen.Generator(engine, **settings) as generator:
        # A stream that is never read runs nothing, but it refuses bad options before a user types.
        generator.stream([*opening, {"role": "user", "content": ""}], **options)
        log.info("Type /help for help, or /exit to leave.")

        history = opening
        images: list[bytes] = []
        for line in _typed_lines():
            if line == "/exit":
                return
            if line == "/help":
                typer.echo(HELP, err=True)
            elif line == "/clear":
                history = opening
                images = []
            elif line.split(maxsplit=1)[:1] == ["/image"]:
                images += _read_image(generator, line.removeprefix("/image"))
            elif line:
                messages = [*history, user_message(line, images)]
                images = []
                try:
                    answer = print_stream(generator.stream(messages, **options))
                    history = [*messages, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    write_stdout("\n")
                except ValueError as error:
                    log.error(f"{error} /clear starts a new conversation.")


def user_message(text: str, images: Sequence[bytes]) -> dict[str, Any]:
    if not images:
        return {"role": "user", "content": text}
    parts: list[dict[str, Any]] = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def read_image_files(names: Sequence[str]) -> list[bytes]:
    """Return the files' contents, which then cannot change. This needs no model."""
    from trtgen.inputs.images import open_images

    opened = open_images([{"image": name} for name in names], opens_files=True)
    return [each.file for each in opened if each.file]


def _read_image(generator: "trtgen.Generator", typed: str) -> list[bytes]:
    """Return the content of the file that `/image` names, or else log the fault."""
    name = typed.strip()
    if not name:
        log.error("Name a file, as in: /image photo.jpg")
        return []
    with suppress(OSError, ValueError):  # A terminal quotes or escapes a file that is dropped.
        if not Path(name).exists():
            (name,) = shlex.split(name)
    try:
        images = read_image_files([name])
        generator.encode([user_message("", images)])
        return images
    except ValueError as error:
        log.error(str(error))
        return []


def _typed_lines() -> Iterator[str]:
    """Ask for lines until the input ends. Bytes that are no UTF-8 are left for the tokenizer."""
    while True:
        typer.echo("> ", nl=False, err=True)
        typed = sys.stdin.buffer.readline()
        if not typed:
            return
        yield typed.decode("utf-8-sig", "surrogateescape").strip()
