"""The canonical name of a model, and the default folder for its engine."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from trtgen.errors import ArgumentError
from trtgen.host import default_root

Location = str | os.PathLike[str]

# Such an id has no doubled dash and none beside its slash, so replacing the slash with "--" gives
# a name that no other id has.
PLAIN_HUB_ID = re.compile(r"[\w.]+(-[\w.]+)*/[\w.]+(-[\w.]+)*", re.ASCII)


def canonical(model: Location) -> str:
    """Return a folder's absolute path, or a hub id unchanged."""
    if not isinstance(model, str | os.PathLike) or not model:
        raise ArgumentError(f"A model is named by a hub id or a folder, not by {model!r:.80}.")
    path = Path(model).expanduser()
    try:
        return str(path.resolve()) if path.is_dir() else os.fspath(model)
    except OSError as error:
        raise ArgumentError(f"Cannot open {model!r:.80}: {error.strerror}.") from error


def default_folder(source: str, dtype: str | None = None, quantize: str | None = None) -> Path:
    """Name the engine's folder. Each source and precision gets its own, as ids have no @ or +."""
    if PLAIN_HUB_ID.fullmatch(source):
        name = source.replace("/", "--")
    else:
        label = Path(source).name if Path(source).is_absolute() else source.replace("/", "--")
        label = re.sub(r"[^\w.-]", "-", label[:80], flags=re.ASCII)
        name = f"{label}@{hashlib.sha256(os.fsencode(source)).hexdigest()[:32]}"
    return default_root() / "+".join(filter(None, (name, dtype, quantize)))


def mark_used(folder: Path) -> None:
    """Record a load in the time of a default folder, which `trtgen engines list` shows."""
    with suppress(OSError, RuntimeError):  # The folder is read-only, or there is no home folder.
        if folder.resolve().parent == default_root().resolve():
            os.utime(folder)
