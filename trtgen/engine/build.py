"""Turning a checkpoint into an engine folder."""

from pathlib import Path

import numpy as np

from trtgen.child import with_transformers
from trtgen.engine.checksums import checksums_of
from trtgen.engine.convert import write_weights
from trtgen.engine.encoder import write_encoder
from trtgen.engine.folder import REFERENCE, TOKENIZER, WEIGHTS
from trtgen.engine.locations import Location, canonical, default_folder
from trtgen.engine.manifest import MANIFEST, Manifest, Settings
from trtgen.engine.packings import choose, recorded
from trtgen.engine.publish import check_destination, publish
from trtgen.engine.reference import Reference
from trtgen.engine.weights import Weights
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.conventions import read_conventions
from trtgen.reporting import log


def build(
    model: Location,
    folder: Location | None = None,
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    max_context: int | None = None,
    max_batch: int | None = None,
) -> Path:
    """Write an engine folder for `model`, a hub id or a checkpoint folder, and return its path.

    `dtype` is "float16", "bfloat16" or "float32", and defaults to one that is safe for the model's
    family. `quantize` is "int4", "int8" or "fp8", and quantizes the matrices that the checkpoint
    has not quantized. "fp8-dynamic" is "fp8" with FP8 activations in large steps. `max_context` and
    `max_batch` become the engine's defaults for those settings of a load. An earlier engine in
    `folder` stays until the new one is complete.
    """
    settings = Settings(dtype, quantize, max_context, max_batch)
    source = canonical(model)
    destination = default_folder(source) if folder is None else Path(folder).expanduser()
    check_destination(destination)
    write_engine(source, Checkpoint(source), destination, settings)
    return destination


def write_engine(source: str, checkpoint: Checkpoint, folder: Path, settings: Settings) -> None:
    """Convert the checkpoint, compute its reference logits, and publish the result in `folder`."""
    config = checkpoint.config
    dtype = settings.dtype or checkpoint.family.dtype
    settings.check_context(config)
    # The user may have given NumPy integers, which JSON does not take.
    max_context = settings.max_context and int(settings.max_context)
    max_batch = settings.max_batch and int(settings.max_batch)
    choice = choose(checkpoint, dtype, settings.quantize)
    precision = choice.precision
    if choice.notice:
        log.warning(choice.notice)
    conventions = with_transformers(read_conventions, source, checkpoint.folder)

    def write(data: Path) -> Manifest:
        offsets = write_weights(data / WEIGHTS, checkpoint, choice)
        mapped = np.memmap(data / WEIGHTS, np.uint8, "r")  # The model need not fit in memory.
        weights = Weights(data / WEIGHTS, config, precision, checksums=None).arrays_in(mapped)
        context_length = max_context or config.max_positions
        reference = Reference.compute(config, precision, weights, context_length)
        (data / REFERENCE).write_bytes(reference.to_bytes())
        if conventions.tokenizer is not None:
            (data / TOKENIZER).write_bytes(conventions.tokenizer)
        encoder = write_encoder(data, checkpoint, precision.dtype)
        files = sorted(path for path in data.iterdir() if path.name != MANIFEST)
        return Manifest(
            source=source,
            fingerprint=checkpoint.fingerprint,
            model_type=checkpoint.hf_config["model_type"],
            dtype=dtype,
            dtype_chosen=settings.dtype is not None,
            quantize=settings.quantize,
            packings=recorded(precision.packings, config),
            w8a8_error=reference.measure_w8a8_error(config, precision, weights),
            max_context=max_context,
            max_batch=max_batch,
            spec=config,
            encoder=encoder,
            generation=conventions.generation,
            chat_template=conventions.chat_template,
            special_tokens=conventions.special_tokens,
            data=data.name,
            offsets=offsets,
            checksums={path.name: checksums_of(path) for path in files},
        )

    publish(folder, write)
