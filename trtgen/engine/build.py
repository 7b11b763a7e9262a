"""Turning a checkpoint into an engine folder."""

import hashlib
import os
from pathlib import Path

from trtgen.child import with_transformers
from trtgen.engine import folder as folders
from trtgen.engine.manifest import Manifest
from trtgen.engine.reference import Reference
from trtgen.engine.weights import Weights, write_weights
from trtgen.errors import ArgumentError, TrtgenError, whole_number
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.conventions import read_conventions
from trtgen.models.source import fingerprint, locate_checkpoint

DEFAULT_CONTEXT, DEFAULT_BATCH = 4096, 8
MAX_BATCH = 1024

Location = str | os.PathLike[str]


def build(
    model: Location,
    folder: Location | None = None,
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    max_context: int | None = None,
    max_batch: int = DEFAULT_BATCH,
) -> Path:
    """Write an engine folder for `model`, a hub id or a checkpoint folder, and return its path.

    `dtype` is "float16", "bfloat16" or "float32", and defaults to one that is safe for the model's
    family. `quantize="int8"` stores the matrices in 8 bits. `max_context` bounds a prompt and its
    new tokens together, and defaults to the model's own limit or 4096, whichever is less.
    `max_batch` bounds the requests that run at once. An earlier engine in `folder` stays until the
    new one is whole.
    """
    if dtype is not None and dtype not in DTYPES:
        raise ArgumentError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    if quantize not in (None, "int8"):
        raise ArgumentError(f'quantize must be "int8", the only format, not {quantize!r:.80}.')
    max_batch = whole_number("max_batch", max_batch, 1, MAX_BATCH)
    source = _canonical(model)
    destination = default_folder(source) if folder is None else Path(folder).expanduser()
    folders.check_destination(destination)
    return _build(source, Checkpoint(source), destination, dtype, quantize, max_context, max_batch)


def _build(
    source: str,
    checkpoint: Checkpoint,
    destination: Path,
    dtype: str | None = None,
    quantize: str | None = None,
    max_context: int | None = None,
    max_batch: int = DEFAULT_BATCH,
) -> Path:
    spec, dtype = checkpoint.spec, dtype or checkpoint.family.dtype
    if max_context is None:
        max_context = min(spec.max_positions, DEFAULT_CONTEXT)
    context = whole_number("For this model, max_context", max_context, 2, spec.max_positions)
    precision = Precision(DTYPES[dtype], bool(quantize))
    conventions = with_transformers(read_conventions, source, checkpoint.folder)

    def write(data: Path) -> Manifest:
        offsets = write_weights(data / folders.WEIGHTS, checkpoint.read, spec, precision)
        weights = Weights(data / folders.WEIGHTS, offsets, spec, precision)
        reference = Reference.compute(spec, precision, weights, context)
        (data / folders.REFERENCE).write_bytes(reference.to_bytes())
        if conventions.tokenizer is not None:
            (data / folders.TOKENIZER).write_bytes(conventions.tokenizer)
        return Manifest(
            source=source,
            fingerprint=checkpoint.fingerprint,
            dtype=dtype,
            quantize=quantize,
            max_context=context,
            max_batch=max_batch,
            spec=spec,
            generation=conventions.generation,
            chat_template=conventions.chat_template,
            special_tokens=conventions.special_tokens,
            data=data.name,
            offsets=offsets,
        )

    folders.publish(destination, write)
    return destination


def open_engine(location: Location) -> folders.Engine:
    """Open an engine folder, or the engine of a checkpoint, which is built if it is not current."""
    source = _canonical(location)
    if folders.is_engine(path := Path(location).expanduser()):
        return folders.Engine(path)
    if path.is_file():
        raise TrtgenError(f"{path} is a file. This takes an engine folder or a checkpoint.")
    if path.exists() and not (path / "config.json").exists():
        raise TrtgenError(
            f"{path} is neither an engine folder (with trtgen.json) "
            "nor a checkpoint folder (with config.json)."
        )
    folder = default_folder(source)
    if not _is_current(folder, source):
        checkpoint = Checkpoint(source)  # a wrong name is refused before a folder is made for it
        folders.check_destination(folder)
        with folders.writing(folder):  # another process may be building the same
            if not _is_current(folder, source):
                old = Manifest.read(folder) if folders.is_engine(folder) else None
                settings = ("dtype", "quantize", "max_context", "max_batch") if old else ()
                _build(
                    source, checkpoint, folder, **{name: getattr(old, name) for name in settings}
                )
    return folders.Engine(folder)


def _is_current(folder: Path, source: str) -> bool:
    if not folders.is_engine(folder):
        return False
    manifest, files = Manifest.read(folder), locate_checkpoint(source)
    return (manifest.source, manifest.fingerprint) == (source, fingerprint(files))


def default_folder(source: str) -> Path:
    """Where the engine of a checkpoint goes when no folder is named."""
    checkout = Path(__file__).parents[2]
    if named := os.environ.get("TRTGEN_ENGINES"):
        root = Path(named)
    elif (checkout / "pyproject.toml").exists() and (checkout / "engines").is_dir():
        root = checkout / "engines"
    else:
        root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trtgen"
    if Path(source).is_absolute():
        source = f"{Path(source).name}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:8]}"
    return root.expanduser() / source.replace("/", "--")


def _canonical(model: Location) -> str:
    if not isinstance(model, str | os.PathLike) or not model:
        raise ArgumentError(f"A model is named by a hub id or a folder, not by {model!r:.80}.")
    path = Path(model).expanduser()
    try:
        return str(path.resolve()) if path.is_dir() else os.fspath(model)
    except OSError as error:
        raise ArgumentError(f"Cannot open {model!r:.80}: {error.strerror}.") from error
