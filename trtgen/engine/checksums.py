"""Checksums of an engine's files. Each 2 MiB chunk has its own, so it can be checked alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import xxhash

from trtgen.errors import DamagedEngine, TrtgenError

CHUNK = 2**21  # The bytes in a chunk. The engine format fixes this.
checksum = xxhash.xxh3_64_hexdigest


def checksums_of(path: Path) -> list[str]:
    with path.open("rb") as file:
        return [checksum(chunk) for chunk in iter(partial(file.read, CHUNK), b"")]


def read_checked(path: Path, expected: list[str] | None) -> bytes:
    """Read and check a small file. `expected` is None in format 1, which has no checksums."""
    with reading(path):
        content = path.read_bytes()
    found = [checksum(content[start : start + CHUNK]) for start in range(0, len(content), CHUNK)]
    if expected is not None and found != expected:
        raise DamagedEngine(path, "it fails its checksum")
    return content


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a missing or unreadable file as damage, unless only the permission is lacking."""
    try:
        yield
    except PermissionError as error:
        raise TrtgenError(f"Cannot read {path}: {error.strerror}.") from error
    except OSError as error:
        raise DamagedEngine(path, str(error.strerror)) from error
