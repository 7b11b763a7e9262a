"""Replacing the content of an engine folder in one atomic step."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from trtgen.engine.folder import PLANS
from trtgen.engine.manifest import DATA, MANIFEST, Manifest
from trtgen.errors import TrtgenError
from trtgen.host import default_root

LOCK = "trtgen.lock"


def check_destination(folder: Path) -> None:
    """Refuse a folder that holds anything but an engine or what is left of one."""
    if not folder.exists():
        return
    if folder.is_dir():
        names = {path.name for path in folder.iterdir()}
        from_builds = {name for name in names if name == LOCK or DATA.fullmatch(name)}
        has_other_files = bool(names - from_builds - {PLANS})
        if not names or (from_builds and (MANIFEST in names or not has_other_files)):
            return
    raise TrtgenError(f"{folder} exists and is not an engine folder. Name a new or empty folder.")


@contextmanager
def writing(folder: Path, wait: bool = True) -> Iterator[None]:
    """Hold the folder's lock. A thread that holds it may take it again."""
    try:
        with FileLock(folder / LOCK, is_singleton=True).acquire(blocking=wait):
            yield
    except OSError as error:
        raise TrtgenError(f"Cannot write the engine to {folder}: {error}") from error


def publish(folder: Path, write: Callable[[Path], Manifest]) -> None:
    """Have `write` fill a new data folder, then switch to it by renaming its manifest."""
    _clear_killed_builds(default_root())
    with writing(folder):
        _clear_unused_data(folder)
        data = folder / f"data-{uuid.uuid4().hex}"
        data.mkdir()
        try:
            (data / MANIFEST).touch()  # Until it moves out, it marks the data as unfinished.
            (data / MANIFEST).write_bytes(write(data).to_bytes())
            for path in data.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        except BaseException:
            shutil.rmtree(data, ignore_errors=True)
            raise
        (data / MANIFEST).replace(folder / MANIFEST)
        _clear_unused_data(folder)


def _clear_unused_data(folder: Path) -> None:
    """Delete the data folders that the manifest does not name.

    The manifest is searched and not parsed, as it may be damaged or of a later format.
    """
    manifest = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).exists() else b""
    for data in folder.iterdir():
        if DATA.fullmatch(data.name) and data.name.encode() not in manifest:
            shutil.rmtree(data, ignore_errors=True)


def _clear_killed_builds(root: Path) -> None:
    """Delete the unfinished data of killed builds in all default folders.

    Other models' folders are included, as they may never be built again. A running build is
    skipped, because it holds its folder's lock.
    """
    for marker in list(root.glob(f"*/data-*/{MANIFEST}")):
        data = marker.parent
        with suppress(TrtgenError), writing(data.parent, wait=False):
            if DATA.fullmatch(data.name) and marker.exists():
                shutil.rmtree(data, ignore_errors=True)
