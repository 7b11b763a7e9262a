"""The `trtgen` command. Results go to standard output, and all else to standard error."""

import logging
import os
import sys

import typer

import trtgen
from trtgen.cli import build, chat, diagnose, generate, serve
from trtgen.cli.flags import with_shared_flags
from trtgen.errors import TrtgenError
from trtgen.reporting import log

app = typer.Typer(
    help=trtgen.__doc__, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)
for command in (
    *(generate.generate, chat.chat, serve.serve, build.build),
    *(diagnose.verify, diagnose.doctor, diagnose.profile),
):
    app.command()(with_shared_flags(command))


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would ask for torch
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="trtgen")
    except TrtgenError as error:
        sys.exit(f"Error: {error}")
