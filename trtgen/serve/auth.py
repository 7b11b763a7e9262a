"""Checking the API key, and telling clients apart."""

import secrets
from hashlib import sha256
from typing import NamedTuple, Self

from starlette.requests import HTTPConnection

from trtgen.serve.config import CacheScope
from trtgen.serve.errors import ApiError

PROXY_HEADERS = "x-forwarded-for", "x-real-ip", "forwarded"


class Client(NamedTuple):
    """Who sent a request. Each field is a digest, so no key is kept or passed on."""

    owner: str  # Stands for the API key, which owns stored responses.
    queue_key: str  # Requests with the same value share one client's part of the server.
    cache_key: str  # Requests with the same value may share cached prefixes.

    @classmethod
    def of(cls, http: HTTPConnection, api_key: str | None, cache_scope: CacheScope) -> Self:
        """Identify the client that sent a request.

        A proxy's headers can be forged, so they count beside the address and not instead.
        """
        key = api_key or _keys_in(http)
        address = http.client.host if http.client else ""
        forwarded = [",".join(http.headers.getlist(name)) for name in PROXY_HEADERS]
        # The nearest proxy appends the last entry. The entries before it are the client's claims.
        nearest = next(filter(None, forwarded), "").rpartition(",")[2].strip()
        owner = _digest(key)
        cache_keys = {"all": "", "key": owner, "client": _digest(key, address, forwarded)}
        return cls(owner, _digest(key, address, nearest), cache_keys[cache_scope])

    def cache_salt(self, own_salt: str | None, labels: tuple[str | None, ...]) -> str:
        """Return the salt that keeps this client's prefixes apart in the prefix cache.

        A cached prefix brings the first token sooner, which would show what others have sent.
        The request's `own_salt` always counts, and its `labels` count unless all clients share.
        """
        return _digest(self.cache_key, own_salt, labels if self.cache_key else ())


def check_api_key(http: HTTPConnection, api_key: str | None) -> None:
    if api_key is None:
        return
    if not any(secrets.compare_digest(key.encode(), api_key.encode()) for key in _keys_in(http)):
        raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")


def _keys_in(http: HTTPConnection) -> list[str]:
    """Return the API keys in a request's headers.

    OpenAI's clients send a bearer token. Anthropic's send that, or x-api-key, or both.
    """
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return sorted({bearer, http.headers.get("x-api-key", "")} - {""})


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()
