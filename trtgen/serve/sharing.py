"""Whose requests share cached prefixes.

The time to the first token shows whether a prefix was cached, and so what another client has sent.
"""

from hashlib import sha256

from starlette.requests import HTTPConnection

from trtgen.serve.settings import CacheScope

PROXY_HEADERS = "forwarded", "x-forwarded-for", "x-real-ip"


def bearer_token(request: HTTPConnection) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def client_of(request: HTTPConnection, scope: CacheScope) -> list[str]:
    """A proxy's headers can be forged, so they count beside the address, never in its place."""
    if scope == "all":
        return []
    if scope == "key":
        return [bearer_token(request)]
    forwarded = (repr(request.headers.getlist(name)) for name in PROXY_HEADERS)
    return [bearer_token(request), request.client.host if request.client else "", *forwarded]


def cache_salt(client: list[str], salt: str | None, *labels: str | None) -> str:
    """A request's own `salt` always counts. Its `labels` count where clients are told apart."""
    return sha256(repr((client, salt, labels if client else ())).encode()).hexdigest()
