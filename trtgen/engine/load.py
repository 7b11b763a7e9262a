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


def load_engine(
    location: Location,
    use: Callable[[Engine], T],
    dtype: str | None = None,
    quantize: str | None = None,
) -> T:
    """Open an engine and `use` it. Damage to its weights shows only when `use` reads them."""
    return use_engine(open_engine(location, dtype, quantize), use)


def use_engine(engine: Engine, use: Callable[[Engine], T]) -> T:
    """If `use` finds an automatic engine damaged, that is built again for one more try."""
    mark_used(engine.folder)
    try:
        return use(engine)
    except DamagedEngine as error:
        if not (engine.automatic and error.path.is_relative_to(engine.folder)):
            raise
        damage = DamagedEngine(error.path, error.cause)  # without the frames, which hold memory
    old = engine.manifest
    wanted = Settings(old.dtype if old.dtype_chosen else None, old.quantize)
    return use(_rebuilt(engine.folder, old.source, wanted, damage))


def open_engine(
    location: Location, dtype: str | None = None, quantize: str | None = None
) -> Engine:
    """Open an engine folder, or the engine of a checkpoint, which is built if it is not current.

    `dtype` and `quantize` select a checkpoint's engine. An engine folder must already have them.
    """
    source, wanted = canonical(location), Settings(dtype, quantize)
    if is_engine(path := Path(location).expanduser()):
        engine = Engine(path)
        if not _has_precision(manifest := engine.manifest, wanted):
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
        if current := _current(folder, source, wanted):
            return current
    return _rebuilt(folder, source, wanted)


def _current(folder: Path, source: str, wanted: Settings) -> Engine | None:
    if not is_engine(folder):
        return None
    manifest = (engine := Engine(folder, automatic=True)).manifest
    state = source, fingerprint(locate_checkpoint(source))
    is_current = (manifest.source, manifest.fingerprint) == state
    return engine if is_current and _has_precision(manifest, wanted) else None


def _rebuilt(
    folder: Path, source: str, wanted: Settings, damage: DamagedEngine | None = None
) -> Engine:
    checkpoint = Checkpoint(source)  # a wrong name is refused before a folder is made for it
    check_destination(folder)
    with writing(folder):  # another process may have built the same meanwhile
        try:
            engine = _current(folder, source, wanted)
            if engine and not (damage and damage.path.is_relative_to(engine.data)):
                return engine
        except DamagedEngine as error:
            damage = error
        if damage:
            log.warning(f"{damage.path} is damaged ({damage.cause}), so the engine is built again.")
        kept = _kept_settings(folder, source, checkpoint)
        dtype, quantize = wanted.dtype or kept.dtype, wanted.quantize or kept.quantize
        write_engine(source, checkpoint, folder, replace(kept, dtype=dtype, quantize=quantize))
        return Engine(folder, automatic=True)


def _has_precision(manifest: Manifest, wanted: Settings) -> bool:
    return wanted.dtype in (None, manifest.dtype) and wanted.quantize in (None, manifest.quantize)


def _kept_settings(folder: Path, source: str, checkpoint: Checkpoint) -> Settings:
    """What the user chose for the engine that is being replaced."""
    try:
        if not is_engine(folder) or (old := Manifest.read(folder)).source != source:
            return Settings()
    except DamagedEngine:
        log.warning("Any settings that it was built with are lost, and the defaults apply.")
        return Settings()
    chosen, context, batch = old.dtype_chosen, old.max_context, old.max_batch
    if old.checksums is None:  # format 1 records its defaults too, so what differs was chosen
        chosen = old.spec == checkpoint.config and old.dtype != checkpoint.family.dtype
        context = None if context == min(old.spec.max_positions, 4096) else context
        batch = None if batch == 8 else batch
    if context and context > (positions := checkpoint.config.max_positions):
        log.warning(f"{source} now has {positions} positions, so max_context={context} is dropped.")
        context = None
    return Settings(old.dtype if chosen else None, old.quantize, context, batch)
