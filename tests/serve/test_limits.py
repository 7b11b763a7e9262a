"""Clients that ask too much or misbehave, against a server with low limits."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from tests.serve.servers import REQUEST, eventually, post, running, serving, until_closed
from trtgen.serve import limits

LIMITS = {
    **dict.fromkeys(["HEADER_SECONDS", "BODY_SECONDS", "UNREAD_SECONDS"], 1),
    "JOB_SECONDS": 4,
    "JOB_MEMORY_BYTES": 150 * 2**20,
    "WORKER_WAIT_SECONDS": 60,
    "MAX_HELD_BYTES": 5 * 2**19,
}
SCORED = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n"
UPGRADE_HEADERS = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"


@pytest.fixture(scope="module")
def strict(chat_engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(chat_engine, "cpu", folder, "--max-queue", "2", limits=LIMITS) as server:
        server.for_large = sorted(server.workers(), key=lambda worker: worker.pid)[2:]
        yield server


@pytest.fixture
def server(strict):
    """It has three places in the batch and two in the queue. Each test must leave it as new."""
    yield strict
    eventually(lambda: strict.metric("open_choices") == strict.metric("held_bytes") == 0)
    assert tokens(strict, n=5) == 10 and strict.fetch("/health")[0] == 200
    assert "Traceback" not in strict.log.read_text()


def tokens(server, **fields):
    request = REQUEST | {"max_tokens": 2} | fields
    return server.client().completions.create(**request).usage.completion_tokens


def chat(server, **fields):
    status, text = server.fetch(
        "/v1/chat/completions", json.dumps({"model": "model"} | fields).encode()
    )
    return status, json.loads(text)


def test_a_full_queue_refuses_and_disconnects_free_it(server):
    before = server.metric("requests_total", ending="cancelled")
    next(stream := server.client().completions.create(stream=True, **REQUEST))
    with server.steering("hold"):
        waiting = [server.connect(post(prompt=[5], n=2, stream=each)) for each in (True, False)]
        eventually(lambda: server.metric("open_choices") == 5)
        with pytest.raises(openai.RateLimitError, match="queue is full") as raised:
            tokens(server)
        assert raised.value.response.headers["Retry-After"] == "1"
        for connection in (stream, *waiting):
            connection.close()
        eventually(lambda: server.metric("requests_total", ending="cancelled") == before + 3)
    with pytest.raises(openai.BadRequestError, match="at most 5"):
        tokens(server, n=6)


def test_a_newcomer_gets_in_and_runs_next_beside_a_client_that_fills_the_server(server):
    with ThreadPoolExecutor() as pool:
        with server.steering("hold"):
            floods = [server.connect(post(prompt=[5], max_tokens=590, ignore_eos=True, n=2))]
            eventually(lambda: server.metric("open_choices") == 2)
            floods.append(server.connect(post(prompt=[5], max_tokens=1)))
            eventually(lambda: server.metric("open_choices") == 3)
            floods.append(server.connect(post(prompt=[5], max_tokens=590, ignore_eos=True, n=2)))
            eventually(lambda: server.metric("waiting_choices") == 5)
            with pytest.raises(openai.RateLimitError):
                tokens(server)
            newcomer = pool.submit(tokens, server, extra_headers={"X-Forwarded-For": "127.0.0.9"})
            eventually(lambda: server.metric("waiting_choices") == 6)
        assert newcomer.result() == 2
        eventually(lambda: server.metric("running_choices") == 3)
        with server.steering("hold"):
            assert server.metric("open_choices") == 4
            assert 0 < server.metric("kv_cache_usage_ratio") < 1
    for connection in floods:
        connection.close()
    eventually(lambda: server.metric("running_choices") == server.metric("waiting_choices") == 0)


@pytest.mark.parametrize("streamed", [True, False])
def test_clients_that_stop_reading_hold_no_place_and_are_dropped(server, streamed):
    before = server.metric("first_token_seconds_count")
    request = post("chat/completions", **SCORED, max_tokens=300, ignore_eos=True, stream=streamed)
    stalled = [server.connect(request) for _ in range(3)]
    eventually(lambda: server.metric("first_token_seconds_count") == before + 3)
    eventually(lambda: server.metric("open_choices") == server.metric("held_bytes") == 0)
    assert tokens(server, n=5) == 10
    for received in map(until_closed, stalled):
        assert received.startswith(b"HTTP/1.1 200") and b'"length"' not in received


@pytest.mark.parametrize("start", [b"", b"\r\n", b"POST /v1/compl", HEALTH])
def test_headers_that_never_end(server, start):
    assert until_closed(server.connect(start)) == b""


def test_a_body_that_never_ends(server):
    with server.connect(post(prompt=[5])[:-1]) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_too_much_of_what_the_parser_keeps(server):
    chunked = post().split(b"Content-Length")[0] + b"Transfer-Encoding: chunked\r\n\r\n"
    for data in (
        HEALTH + b"a: " + b"b" * limits.MAX_HEADER_BYTES,
        HEALTH + b"a: b\r\n" * (limits.MAX_HEADERS + 1),
        (HEALTH + b"\r\n") * (limits.MAX_PIPELINED_REQUESTS + 2),
        (HEALTH + UPGRADE_HEADERS + b"\r\n") * 500,
        b"CONNECT a:80 HTTP/1.1\r\nHost: a\r\n" + UPGRADE_HEADERS + b"\r\n",
        chunked + b"1\r\n \r\n" * (limits.MAX_BODY_CHUNKS + 1),
    ):
        assert until_closed(server.connect(data)).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("piece_size", [7, 9999])
def test_an_offer_of_http_2_is_ignored(server, chunked, piece_size):
    body = json.dumps(REQUEST | {"max_tokens": 2}).encode()
    start = post().split(b"Content-Length")[0] + UPGRADE_HEADERS
    end = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    if chunked:
        end = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    data = start + end + start + b"Connection: close\r\n" + end
    connection = server.connect(b"")
    for offset in range(0, len(data), piece_size):
        connection.sendall(data[offset : offset + piece_size])
        time.sleep(0.001)
    answers = until_closed(connection)
    assert answers.count(b"HTTP/1.1 200") == answers.count(b'"completion_tokens":2') == 2


def test_idle_connections_give_way_and_have_a_deadline_too(tiny_engine, tmp_path):
    low = {"SPARE_CONNECTIONS": 1, "IDLE_SECONDS": 2, "HEADER_SECONDS": 2}
    with serving(tiny_engine, "cpu", tmp_path, "--max-queue", "0", limits=low) as server:
        oldest, *others = (server.connect(HEALTH + b"\r\n") for _ in range(4))
        for connection in (oldest, *others):
            assert connection.recv(999).startswith(b"HTTP/1.1 200")
            connection.sendall(HEALTH)  # the start of a second request
        assert tokens(server) == 2
        with suppress(ConnectionError):
            oldest.sendall(b"\r\n")
        others[-1].sendall(b"\r\n")
        assert b"200 OK" not in until_closed(oldest)
        assert [b"200 OK" in until_closed(each) for each in others] == [False, False, True]


def test_large_bodies_have_workers_of_their_own(server):
    invalid = {"logit_bias": dict.fromkeys(map(str, range(120_000)), "x")}
    workers = server.for_large
    with ThreadPoolExecutor() as pool:
        for worker in workers:
            worker.suspend()
        try:
            refused = pool.submit(chat, server, **SCORED, **invalid)
            eventually(lambda: server.metric("held_bytes") > 2**20)
            assert tokens(server) == 2 and not refused.done()
        finally:
            for worker in workers:
                worker.resume()
        status, body = refused.result()
    assert status == 400 and "logit_bias" in body["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="max_context"):
        tokens(server, prompt="a " * 10**6)


@pytest.mark.parametrize(("content", "words"), [("loop", "4 seconds"), ("memory", "150 MiB")])
def test_a_template_that_runs_away_costs_only_its_own_request(server, content, words):
    workers = server.workers()
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(chat, server, messages=[{"role": "user", "content": content}])
        assert tokens(server, max_tokens=50) == 50
        status, body = refused.result()
    assert status == 400 and words in body["error"]["message"]
    eventually(lambda: len(running(workers)) == len(workers) - 1)
    eventually(lambda: len(server.workers()) == len(workers))


def test_workers_that_die_are_replaced(server):
    eventually(lambda: not any(server.log.parent.glob("starting-*")))
    for worker in (workers := {*server.workers()} - {*server.for_large}):
        worker.kill()
    eventually(lambda: not running(workers))
    assert tokens(server) == 2


def test_a_large_answer_is_encoded_as_it_comes_and_within_a_limit(server):
    request = SCORED | {"max_tokens": 590, "ignore_eos": True, "temperature": 0}
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(chat, server, n=2, **request)
        eventually(lambda: server.metric("held_bytes") > 10**4)
        with server.steering("hold"):
            assert server.metric("open_choices") == 2
        status, body = whole.result()
    assert status == 200 and len(body["choices"]) == 2
    for choice in body["choices"]:
        assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [20] * 590
    status, body = chat(server, n=5, **request)
    assert status == 429 and "unsent responses" in body["error"]["message"]


def test_the_loop_collects_garbage_only_while_it_is_idle(server):
    with server.steering("litter"):
        assert tokens(server, max_tokens=40) == 40
    eventually(server.log.with_name("collected-idle").exists)
    assert not server.log.with_name("collected-busy").exists()
