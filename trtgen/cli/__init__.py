"""The `trtgen` command. Results go to standard output, and all else to standard error.

Each command imports the runtime only when it runs. So `--help` is quick, and `trtgen doctor`
works even if one of trtgen's dependencies cannot be imported.
"""

import io
import logging
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

import trtgen
from trtgen.cli import build, chat, diagnose, engines, generate, serve
from trtgen.cli.flags import with_shared_flags
from trtgen.errors import TrtgenError
from trtgen.reporting import log

COMMANDS = (
    generate.generate,
    chat.chat,
    serve.serve,
    build.build,
    diagnose.verify,
    diagnose.doctor,
    diagnose.profile,
)

app = typer.Typer(
    help=trtgen.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables would cut long flags short.
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command in COMMANDS:
    app.command()(with_shared_flags(command))
app.add_typer(engines.app, name="engines")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trtgen {metadata.version('trtgen')}")
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print trtgen's version."
        ),
    ] = False,
) -> None:
    """Declare the flags that come before a command's name."""


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would ask for torch.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write any character, so the locale's encoding will not do.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="trtgen")
    except (TrtgenError, OSError) as error:
        # Standard output may be what failed. Python would flush it at exit, and complain again.
        sys.stdout = None
        sys.exit(f"Error: {error}")
    except ImportError as error:
        sys.exit(f"Error: A package cannot be imported: {error}. Run `trtgen doctor`.")
