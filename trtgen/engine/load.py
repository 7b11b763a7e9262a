"""Finding the engine for a name, and building it if it is missing, out of date or damaged."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from trtgen.engine.build import write_engine
from trtgen.engine.folder import Engine, is_engine
from trtgen.engine.locations import Location, canonical, default_folder, mark_used
from trtgen.engine.manifest import Manifest, Settings
from trtgen.engine.publish import check_destination, writing
from trtgen.errors import ArgumentError, DamagedEngine, TrtgenError
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.source import fingerprint, is_checkpoint, locate_checkpoint, refuse_gguf
from trtgen.reporting import log

T = TypeVar("T")

# The defaults of the release that wrote format 1.
FORMAT1_MAX_CONTEXT = 4096
FORMAT1_MAX_BATCH = 8


def load_engine(
    location: Location,
    use: Callable[[Engine], T],
    dtype: str | None = None,
    quantize: str | None = None,
) -> T:
    """Open an engine and call `use` with it, as `use_engine` does."""
    return use_engine(open_engine(location, dtype, quantize), use)


def use_engine(engine: Engine, use: Callable[[Engine], T]) -> T:
    """Call `use` with the engine. If an automatic engine is damaged, rebuild it and try once more.

    Damage to the weights shows only when `use` reads them.
    """
    mark_used(engine.folder)
    try:
        return use(engine)
    except DamagedEngine as error:
        if not (engine.automatic and error.path.is_relative_to(engine.folder)):
            raise
        damage = DamagedEngine(error.path, error.cause)  # The traceback would hold memory.
    old = engine.manifest
    wanted = Settings(old.dtype if old.dtype_chosen else None, old.quantize)
    return use(_rebuild(engine.folder, old.source, wanted, damage))


def open_engine(
    location: Location, dtype: str | None = None, quantize: str | None = None
) -> Engine:
    """Open an engine folder, or the engine of a checkpoint, which is built if it is not current.

    `dtype` and `quantize` select a checkpoint's engine. An engine folder must already have them.
    """
    source = canonical(location)
    wanted = Settings(dtype, quantize)
    path = Path(location).expanduser()
    if is_engine(path):
        engine = Engine(path)
        manifest = engine.manifest
        if not _has_precision(manifest, wanted):
            raise ArgumentError(
                f"{path} was built with dtype={manifest.dtype!r} and "
                f"quantize={manifest.quantize!r}, which a load cannot change. Leave dtype and "
                f"quantize out, or give them with its checkpoint, {manifest.source}."
            )
        return engine
    if path.exists() and not is_checkpoint(path):
        refuse_gguf(path)
        if path.is_file():
            raise TrtgenError(f"{path} is a file. This takes an engine folder or a checkpoint.")
        raise TrtgenError(
            f"{path} is neither an engine folder (with trtgen.json) "
            "nor a checkpoint folder (with config.json or adapter_config.json)."
        )
    folder = default_folder(source, dtype, quantize)
    with suppress(DamagedEngine):
        if current := _open_if_current(folder, source, wanted):
            return current
    return _rebuild(folder, source, wanted)


def _open_if_current(folder: Path, source: str, wanted: Settings) -> Engine | None:
    """Open the engine if it matches the checkpoint's content and the wanted precision."""
    if not is_engine(folder):
        return None
    engine = Engine(folder, automatic=True)
    manifest = engine.manifest
    present_fingerprint = fingerprint(locate_checkpoint(source))
    is_current = manifest.source == source and manifest.fingerprint == present_fingerprint
    return engine if is_current and _has_precision(manifest, wanted) else None


def _rebuild(
    folder: Path, source: str, wanted: Settings, damage: DamagedEngine | None = None
) -> Engine:
    checkpoint = Checkpoint(source)  # A wrong name is refused before a folder is made for it.
    check_destination(folder)
    with writing(folder):
        try:  # Another process may have built the engine while this one waited for the lock.
            engine = _open_if_current(folder, source, wanted)
            if engine and not (damage and damage.path.is_relative_to(engine.data)):
                return engine
        except DamagedEngine as error:
            damage = error
        if damage:
            log.warning(f"{damage.path} is damaged ({damage.cause}), so the engine is built again.")
        kept = _kept_settings(folder, source, checkpoint)
        settings = replace(
            kept, dtype=wanted.dtype or kept.dtype, quantize=wanted.quantize or kept.quantize
        )
        write_engine(source, checkpoint, folder, settings)
        return Engine(folder, automatic=True)


def _has_precision(manifest: Manifest, wanted: Settings) -> bool:
    return wanted.dtype in (None, manifest.dtype) and wanted.quantize in (None, manifest.quantize)


def _kept_settings(folder: Path, source: str, checkpoint: Checkpoint) -> Settings:
    """Return the settings that the user chose for the engine that is being replaced."""
    if not is_engine(folder):
        return Settings()
    try:
        old = Manifest.read(folder)
    except DamagedEngine:
        log.warning("Any settings that it was built with are lost, and the defaults apply.")
        return Settings()
    if old.source != source:
        return Settings()
    settings = _chosen_settings(old, checkpoint)
    max_context = settings.max_context
    positions = checkpoint.config.max_positions
    if max_context and max_context > positions:
        log.warning(
            f"{source} now has {positions} positions, so max_context={max_context} is dropped."
        )
        return replace(settings, max_context=None)
    return settings


def _chosen_settings(old: Manifest, checkpoint: Checkpoint) -> Settings:
    if old.checksums is not None:
        dtype = old.dtype if old.dtype_chosen else None
        return Settings(dtype, old.quantize, old.max_context, old.max_batch)
    # Format 1 records its defaults too, so only a value that differs from those was chosen.
    dtype_chosen = old.spec == checkpoint.config and old.dtype != checkpoint.family.dtype
    default_context = min(old.spec.max_positions, FORMAT1_MAX_CONTEXT)
    return Settings(
        dtype=old.dtype if dtype_chosen else None,
        quantize=old.quantize,
        max_context=None if old.max_context == default_context else old.max_context,
        max_batch=None if old.max_batch == FORMAT1_MAX_BATCH else old.max_batch,
    )
