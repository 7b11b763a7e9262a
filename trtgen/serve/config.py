"""The server's own settings. The command line reads them without importing the server."""

import os
import re
from collections.abc import Iterable
from typing import Literal, get_args

from trtgen.errors import ArgumentError, whole_number

CacheScope = Literal["client", "key", "all"]
LogLevel = Literal["debug", "info", "warning", "error"]

KEY_VARIABLE = "TRTGEN_API_KEY"
NO_KEY_WARNING = f"{KEY_VARIABLE} is not set, so anyone who reaches this server can use the model."
DEFAULT_MAX_QUEUE = 256


class ServerConfig:
    """The checked settings. `name` is what clients call the model."""

    def __init__(
        self,
        name: str,
        api_key: str | None = None,
        max_queue: int = DEFAULT_MAX_QUEUE,
        cache_scope: CacheScope = "client",
        allow_origin: str | Iterable[str] | None = None,
        log_level: LogLevel = "info",
    ) -> None:
        _check_one_of("cache_scope", cache_scope, get_args(CacheScope))
        _check_one_of("log_level", log_level, get_args(LogLevel))
        self.name = name
        self.api_key = _api_key(api_key)
        self.max_queue = whole_number("max_queue", max_queue, 0)
        self.cache_scope = cache_scope
        self.origins = _origins(allow_origin)
        self.log_level = log_level


def _check_one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ArgumentError(f"{name} must be one of {', '.join(allowed)}, not {value!r:.80}.")


def _api_key(given: str | None) -> str | None:
    """Return the key that clients must send. An empty key must not leave the server open."""
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is None:
        return None
    stripped = key.strip()
    if not (stripped and key.isascii() and stripped.isprintable()):
        raise ArgumentError("The API key is empty, or has characters that a header cannot carry.")
    return stripped


def _origins(given: str | Iterable[str] | None) -> list[str]:
    """Write origins as browsers send them. Any other form would silently match no page."""
    if isinstance(given, str):
        given = [given]
    origins = [str(origin).lower().removesuffix("/") for origin in given or ()]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
            raise ArgumentError(f"An origin is * or like https://example.com, not {origin!r:.80}.")
    return origins
