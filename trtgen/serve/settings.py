"""The server's defaults, which the command line reads without importing the server."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from trtgen.errors import ArgumentError
from trtgen.executor.devices import choose_gpu
from trtgen.executor.limits import LARGEST_SHARE

CacheScope = Literal["client", "key", "all"]

KEY_VARIABLE = "TRTGEN_API_KEY"
NO_KEY = f"{KEY_VARIABLE} is not set, so anyone who reaches this server can use the model."
MAX_QUEUE = 256


def for_serving(given: Mapping[str, Any]) -> dict[str, Any]:
    """Generator's arguments. A server has its GPU to itself, but shares the host's memory."""
    if choose_gpu(given.get("device", "auto")) is None:
        return {**given, "device": "cpu"}
    return {"kv_cache_memory": LARGEST_SHARE, **given}


def api_key(given: str | None = None) -> str | None:
    """The key that clients must send, if any. An empty one must not leave the server open."""
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise ArgumentError("The API key is empty, or has characters that a header cannot carry.")
    return key and key.strip()
