"""Listing and removing the default folders, where engines go that are given no folder."""

import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtgen.engine.folder import PLANS, REFERENCE, TOKENIZER, WEIGHTS
from trtgen.engine.locations import canonical, default_folder
from trtgen.engine.manifest import DATA, MANIFEST
from trtgen.engine.publish import LOCK, writing
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.host import default_root
from trtgen.models.source import CONFIGS

# Every name that `default_folder` gives: OWNER--MODEL or LABEL@HASH, and perhaps a precision.
DEFAULT_NAME = re.compile(r"(.+--[^+]+|.*@[0-9a-f]{32})(\+[\w-]+)*")
PLAN_SUFFIXES = ".plan", ".partial", ".mode"


@dataclass(frozen=True)
class DefaultFolder:
    """A default folder. It holds an engine, or only the plans of a user's export."""

    path: Path
    source: str | None  # The checkpoint's path or hub id, if a readable manifest names it.

    def num_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())

    def last_use(self) -> float:
        """Return the time of the last build or load. See `mark_used`."""
        return self.path.stat().st_mtime

    def source_is_gone(self) -> bool:
        """Whether the checkpoint's folder no longer exists, or the hub's cache has dropped it."""
        if self.source is None:
            return False
        if not Path(self.source).is_absolute():
            return not _is_in_hub_cache(self.source)
        try:
            Path(self.source).stat()
        except OSError as error:  # A folder that we may not enter is still there.
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def check_removable(self) -> None:
        """Refuse a folder that holds anything which trtgen did not write."""
        checksums = _read_manifest(self.path).get("checksums") or ()
        data_files = {MANIFEST, WEIGHTS, TOKENIZER, REFERENCE, *checksums}
        for path in sorted(self.path.rglob("*")):
            if path.is_symlink() or not _is_ours(path, self.path, data_files):
                raise TrtgenError(f"{self.path} is kept, as trtgen did not write {path}.")

    def remove(self) -> None:
        """Delete the folder, unless a build is writing to it. A loaded engine keeps running."""
        self.check_removable()
        with writing(self.path, wait=False):
            # The manifest goes first, so that an interruption leaves no engine with missing files.
            (self.path / MANIFEST).unlink(missing_ok=True)
            for path in self.path.iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
        with suppress(OSError):  # A build that waited for the lock may be using the folder again.
            if all(path.name == LOCK for path in self.path.iterdir()):
                (self.path / LOCK).unlink(missing_ok=True)
                self.path.rmdir()


def default_folders() -> list[DefaultFolder]:
    """Find the default folders. An engine that a user has named and put beside them is left out."""
    folders = []
    for path in sorted(default_root().glob("*")):
        if path.is_symlink() or not DEFAULT_NAME.fullmatch(path.name):
            continue
        if not any((path / name).exists() for name in (MANIFEST, LOCK, PLANS)):
            continue
        source = _read_manifest(path).get("source")
        if not isinstance(source, str):
            folders.append(DefaultFolder(path, source=None))
        elif default_folder(source).name == path.name.partition("+")[0]:
            folders.append(DefaultFolder(path, source))
    return folders


def named_folders(names: Iterable[str]) -> list[DefaultFolder]:
    """Find default folders by their own name or path, or by their source. Each name must match."""
    folders = default_folders()
    found = []
    for name in names:
        source = canonical(name)
        matches = [
            folder
            for folder in folders
            if name == folder.path.name or source in (folder.source, str(folder.path.resolve()))
        ]
        if not matches:
            raise ArgumentError(f"{name} names no default folder. See `trtgen engines list`.")
        found += matches
    return list(dict.fromkeys(found))


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Read the manifest as plain JSON, as it may be damaged or of a later format."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _is_in_hub_cache(source: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    hub_id, _, revision = source.partition("@")
    cached = (try_to_load_from_cache(hub_id, name, revision=revision or None) for name in CONFIGS)
    return any(isinstance(path, str) for path in cached)


def _is_ours(path: Path, folder: Path, data_files: set[str]) -> bool:
    """Whether a path inside an engine folder is one that trtgen writes."""
    top, *rest = path.relative_to(folder).parts
    if DATA.fullmatch(top):
        return not rest or (len(rest) == 1 and path.name in data_files)
    if top == PLANS:
        return path.is_dir() or path.suffix in PLAN_SUFFIXES
    return top in (MANIFEST, LOCK) and not rest
