"""The server's defaults and limits, which the command line reads without importing the server."""

import os
import re
from collections.abc import Iterable
from typing import Literal

from trtgen.errors import ArgumentError

CacheScope = Literal["client", "key", "all"]

KEY_VARIABLE = "TRTGEN_API_KEY"
NO_KEY = f"{KEY_VARIABLE} is not set, so anyone who reaches this server can use the model."
MAX_QUEUE = 256

# Connections.
SPARE_CONNECTIONS = 4096  # beyond one for each place
MAX_HEADER_BYTES, MAX_HEADERS, HEADER_SECONDS = 64 * 2**10, 100, 30
MAX_BODY, MAX_BODY_CHUNKS, BODY_SECONDS = 2 * 2**20, 8192, 30
MAX_TOKEN_RESPONSE = 4 * 2**20  # of /tokenize and /detokenize
MAX_PIPELINED = 16
UNREAD_SECONDS = 30
# Longer than clients keep an idle connection, or their next request is lost as we close it.
IDLE_SECONDS = 120
SHUTDOWN_SECONDS = 120

# Bodies that wait for a worker and responses that wait for their client, together.
MAX_HELD = 512 * 2**20
SMALL = 64 * 2**10  # a request may always hold this much, and such a body has workers of its own

# The other processes.
WORKER_WAIT_SECONDS, WORKER_START_SECONDS = 30, 120
WORK_SECONDS, WORK_MEMORY = 10, 2**30  # for one body
STEP_SECONDS = 300


def api_key(given: str | None = None) -> str | None:
    """The key that clients must send, if any. An empty one must not leave the server open."""
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise ArgumentError("The API key is empty, or has characters that a header cannot carry.")
    return key and key.strip()


def origins(given: str | Iterable[str] | None) -> list[str]:
    """As browsers send them. Anything else would silently match no page."""
    named = [given] if isinstance(given, str) else given or ()
    found = [str(origin).lower().removesuffix("/") for origin in named]
    for origin in found:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
            raise ArgumentError(f"An origin is * or like https://example.com, not {origin!r:.80}.")
    return found
