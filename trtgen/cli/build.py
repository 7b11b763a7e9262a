"""`trtgen build`: an engine folder from a checkpoint."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import trtgen
from trtgen.generator import Generator
from trtgen.reporting import log
from trtgen.runtime.devices import choose_gpu


def build(
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    folder: Annotated[
        Path | None, Argument(help="Without it, the place where the other commands look for MODEL.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="float16, bfloat16 or float32. Default: one that is safe.")
    ] = None,
    quantize: Annotated[
        str | None, Option(help="int8 halves the weights. It is slower in batches.")
    ] = None,
    max_context: Annotated[
        int | None, Option(help="Prompt plus new tokens. Default: the model's limit, up to 4096.")
    ] = None,
    max_batch: Annotated[int | None, Option(help="Requests that run at once. Default: 8.")] = None,
    device: Annotated[str, Option(help="Also build the plans for this device.")] = "auto",
    speculate: Annotated[str | None, Option(help="Also build the plans for this option.")] = None,
) -> None:
    """Write an engine folder."""
    gpu = choose_gpu(device)
    folder = trtgen.build(
        model, folder, dtype=dtype, quantize=quantize, max_context=max_context, max_batch=max_batch
    )
    log.info(f"The engine is in {folder}")
    if gpu is not None:
        Generator(folder, device, speculate=speculate).close()
