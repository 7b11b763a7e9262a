"""`trtgen build`: an engine folder from a checkpoint."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import trtgen
from trtgen.cli.flags import EngineSettings
from trtgen.config import LoadConfig
from trtgen.reporting import log


def build(
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    folder: Annotated[
        Path | None, Argument(help="Without it, the place where the other commands look for MODEL.")
    ] = None,
    speculate: Annotated[str | None, Option(help="Also build this draft model's plans.")] = None,
    *,
    settings: EngineSettings,
) -> None:
    """Write an engine folder, with its plans if there is a GPU. The limits become its defaults."""
    from trtgen.executor.devices import choose_gpu

    config = LoadConfig(**settings)
    gpu = choose_gpu(config.device)
    folder = trtgen.build(
        model,
        folder,
        dtype=config.dtype,
        quantize=config.quantize,
        max_context=config.max_context,
        max_batch=config.max_batch,
    )
    log.info(f"The engine is in {folder}")
    if gpu is not None:  # The first load on a GPU builds the plans and saves them.
        trtgen.Generator(folder, speculate=speculate, **settings).close()
