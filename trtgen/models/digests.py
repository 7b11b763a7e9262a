"""Hashing the content of files. A large file's hash is recorded, so it is read only once."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from trtgen.host import default_root

RECORD_ERRORS = OSError, RuntimeError  # RuntimeError means that there is no home folder.
LARGE = 2**25  # This counts bytes. A smaller file is hashed in a few milliseconds.
SAMPLES = 64
SAMPLE_BYTES = 4096
CLOCK_TICK = 2.0  # Within this many seconds, a file system may give two writes the same time.


def digest(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_size < LARGE:
            return _hash(file)
        state = _state(file, status)
        with suppress(*RECORD_ERRORS, ValueError):
            known_state, known = _record_path(path).read_text().split()
            if known_state == state and len(known) == len(state):  # A shorter hash is truncated.
                return known
        # Right after a write, a second write could leave the times unchanged.
        times = status.st_ctime, status.st_mtime
        settled = all(abs(time.time() - changed) > CLOCK_TICK for changed in times)
        found = _hash(file)
    if settled:
        with suppress(*RECORD_ERRORS):  # The file is then read again next time.
            record = _record_path(path)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(f"{state} {found}")
    return found


def _hash(file: BinaryIO) -> str:
    file.seek(0)
    hashed = xxh3_128()
    while block := file.read(2**20):
        hashed.update(block)
    return hashed.hexdigest()


def _state(file: BinaryIO, status: os.stat_result) -> str:
    """Hash what any write changes, even one that restores the size and the mtime.

    No program can set the ctime. The samples of the content are for Windows and for read-only
    file system images, which keep no ctime.
    """
    fields = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    state = xxh3_128(repr(fields).encode())
    for sample in range(SAMPLES):
        file.seek(status.st_size * sample // SAMPLES)
        state.update(file.read(SAMPLE_BYTES))
    return state.hexdigest()


def _record_path(path: Path) -> Path:
    return default_root() / ".digests" / xxh3_128(os.fsencode(path.resolve())).hexdigest()
