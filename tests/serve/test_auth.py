"""Cached prefixes stay with the client that sent them."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.checkpoints import random_tokens
from tests.serve.servers import serving
from trtgen.kernels.span import BLOCK_SIZE
from trtgen.serve.processes.model_process import with_serving_defaults

SHARED = 4 * BLOCK_SIZE
OTHERS = {
    "same": {},
    "address": {"address": "127.0.0.2"},
    "forged": {"address": "127.0.0.2", "headers": {"X-Forwarded-For": "127.0.0.1"}},
    "proxied": {"headers": {"X-Forwarded-For": "127.0.0.3"}},
    "token": {"headers": {"Authorization": "Bearer other"}},
    "user": {"user": "a"},
    "prompt_cache_key": {"prompt_cache_key": "a"},
    "cache_salt": {"cache_salt": "a"},
}


def cached(server, address="127.0.0.1", headers=(), **fields):
    """How many tokens a request finds in the prefix cache."""
    before = server.metric("tokens_total", kind="cached")
    body = {"model": "model", "prompt": random_tokens(SHARED + 1), "max_tokens": 1} | fields
    headers = {"Content-Type": "application/json", "Authorization": "Bearer one", **dict(headers)}
    with closing(HTTPConnection(urlsplit(server.url).netloc, source_address=(address, 0))) as http:
        http.request("POST", "/v1/completions", json.dumps(body), headers)
        details = json.load(http.getresponse())["usage"]["prompt_tokens_details"]
    found = server.metric("tokens_total", kind="cached") - before
    assert details["cached_tokens"] == (0 if "n" in fields else found)  # of the first choice
    return found


@pytest.mark.parametrize(
    ("options", "sharing"),
    [
        ((), {"same"}),
        (("--cache-scope", "key"), {"same", "address", "forged", "proxied"}),
        (("--cache-scope", "all"), OTHERS.keys() - {"cache_salt"}),
    ],
)
def test_who_shares_a_prefix(options, sharing, tiny_engine, tmp_path):
    with serving(tiny_engine, "cpu", tmp_path, *options, key=None) as server:
        assert cached(server) == 0
        found = {name: cached(server, **other) for name, other in OTHERS.items()}
        assert found == {name: SHARED * (name in sharing) for name in OTHERS}
        assert cached(server, n=3, cache_salt="b") == 2 * SHARED
        assert cached(server, n=3, cache_salt="c", seed=1) == 2 * SHARED


def test_only_a_gpu_gives_most_of_its_memory(device):
    assert with_serving_defaults({"device": device}).get("kv_cache_memory") == {"cuda": 0.9}.get(
        device
    )
    assert (
        with_serving_defaults({"device": device, "kv_cache_memory": 0.2})["kv_cache_memory"] == 0.2
    )
