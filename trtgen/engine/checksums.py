"""Checksums of an engine's files, one for each chunk, so that a part can be checked on its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import xxhash

from trtgen.errors import DamagedEngine, TrtgenError

CHUNK = 2**21  # bytes. This is a part of the format.
checksum = xxhash.xxh3_64_hexdigest


def checksums_of(path: Path) -> list[str]:
    with path.open("rb") as file:
        return [checksum(chunk) for chunk in iter(partial(file.read, CHUNK), b"")]


def read_checked(path: Path, expected: list[str] | None) -> bytes:
    """All of a small file. Format 1 has no checksums to expect."""
    with reading(path):
        content = path.read_bytes()
    found = [checksum(content[at : at + CHUNK]) for at in range(0, len(content), CHUNK)]
    if expected is not None and found != expected:
        raise DamagedEngine(path, "it fails its checksum")
    return content


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A file that is gone or cannot be read is damage, unless we only lack the right to read it."""
    try:
        yield
    except PermissionError as error:
        raise TrtgenError(f"Cannot read {path}: {error.strerror}.") from error
    except OSError as error:
        raise DamagedEngine(path, str(error.strerror)) from error
