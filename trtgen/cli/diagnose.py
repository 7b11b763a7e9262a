"""`trtgen verify`, `doctor` and `profile`."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import rich
import typer
from rich.markup import escape
from rich.table import Table
from typer import Argument, Option

from trtgen.cli.flags import EngineSettings, LoadSettings, Model
from trtgen.config import LoadConfig
from trtgen.reporting import log


def verify(
    engine: Annotated[str, Argument(help="An engine folder, a checkpoint folder or a hub id.")],
    tokens: Annotated[int, Option(help="The length of the text, up to max_context.")] = 1024,
    checkpoint: Annotated[str | None, Option(help="The checkpoint, if it has moved.")] = None,
    speculate: Annotated[
        str | None, Option(help="A draft head or mtp, to compare with its makers' code too.")
    ] = None,
    *,
    settings: EngineSettings,
) -> None:
    """Compare an engine's logits with those of transformers in FP32."""
    from trtgen.diagnostics.verify import verify as verify_engine
    from trtgen.engine.load import load_engine
    from trtgen.executor.devices import choose_gpu
    from trtgen.loading import Loader

    config = LoadConfig(**settings, speculate=speculate)
    loader = Loader(choose_gpu(config.device), config)
    run = partial(verify_engine, loader=loader, length=tokens, checkpoint=checkpoint)
    report = load_engine(engine, run, config.dtype, config.quantize)
    rich.print(report)
    raise typer.Exit(0 if report.passed else 1)


def doctor(as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False) -> None:
    """Check that the install works."""
    from trtgen.diagnostics.doctor import examine

    findings = examine()
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        table = Table(box=None, show_header=False)
        for check, status, detail, cure in findings:
            table.add_row(status, check, escape(f"{detail}\nCure: {cure}" if cure else detail))
        rich.print(table)
    raise typer.Exit(1 if any(finding.status == "error" for finding in findings) else 0)


def profile(
    engine: Model,
    output: Annotated[
        Path | None, Option(help="The report. Default: trtgen-TIME.nsys-rep.")
    ] = None,
    prompt_tokens: Annotated[int, Option(help="The length of each prompt.")] = 128,
    max_new_tokens: Annotated[
        int, Option("--max-new-tokens", "-n", help="Tokens to record.")
    ] = 128,
    batch: Annotated[int, Option(help="The number of prompts.")] = 1,
    *,
    settings: LoadSettings,
) -> None:
    """Record a warm generation with nsys, and show where a token's time goes."""
    from trtgen.diagnostics.profile import profile as record

    report = output or Path(time.strftime("trtgen-%Y%m%d-%H%M%S.nsys-rep"))
    rich.print(record(engine, settings, report, prompt_tokens, max_new_tokens, batch))
    log.info(f"The report is {report}. Open it with nsys-ui.")
