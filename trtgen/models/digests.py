"""Hashes of files' content. Those of large files are remembered, so each is read only once."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from trtgen.host import default_root

NO_RECORD = OSError, RuntimeError  # the latter without a home folder
LARGE = 2**25  # bytes. A smaller file is hashed in a few milliseconds.
SAMPLES, SAMPLE_BYTES = 64, 4096
CLOCK_TICK = 2.0  # seconds within which a file system may give two writes the same time


def digest(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_size < LARGE:
            return _hash(file)
        state = _state(file, status)
        with suppress(*NO_RECORD, ValueError):
            known_state, known = _record(path).read_text().split()
            if known_state == state and len(known) == len(state):  # else it was cut short
                return known
        settled = all(abs(time.time() - t) > CLOCK_TICK for t in (status.st_ctime, status.st_mtime))
        found = _hash(file)
    if settled:
        with suppress(*NO_RECORD):  # the file is then read again next time
            (record := _record(path)).parent.mkdir(parents=True, exist_ok=True)
            record.write_text(f"{state} {found}")
    return found


def _hash(file: BinaryIO) -> str:
    file.seek(0)
    hashed = xxh3_128()
    while block := file.read(2**20):
        hashed.update(block)
    return hashed.hexdigest()


def _state(file: BinaryIO, status: os.stat_result) -> str:
    """What a write changes, also one that restores the size and the time of modification.

    No program can set the ctime. The samples are for Windows and for images, which keep none.
    """
    fields = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    state = xxh3_128(repr(fields).encode())
    for sample in range(SAMPLES):
        file.seek(status.st_size * sample // SAMPLES)
        state.update(file.read(SAMPLE_BYTES))
    return state.hexdigest()


def _record(path: Path) -> Path:
    return default_root() / ".digests" / xxh3_128(os.fsencode(path.resolve())).hexdigest()
