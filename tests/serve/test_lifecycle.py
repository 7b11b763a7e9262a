"""Queues, disconnects, signals and a failing device."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest

from tests.serve.conftest import KEY, eventually, serving

REQUEST = {"model": "model", "prompt": [5], "max_tokens": 590, "extra_body": {"ignore_eos": True}}

# The real command, but its steps wait while the file `hold` exists, and fail once `fail` does.
STEERED = """
import pathlib, sys, time
import trtgen.cli
from trtgen import DeviceError
from trtgen.core.loop import Loop

folder, advance = pathlib.Path(sys.argv.pop(1)), Loop._advance

def steered(self, wait=True):
    time.sleep(0.002)
    if (folder / "fail").exists():
        raise DeviceError("It fell off the bus.")
    elif (folder / "hold").exists():
        return
    advance(self, wait)

Loop._advance = steered
trtgen.cli.main()
"""


@pytest.fixture
def small(tiny_engine, device, tmp_path):
    """It has room for three running choices and two that wait."""
    program = "-c", STEERED, tmp_path
    with serving(tiny_engine, device, tmp_path, "--max-queue", "2", program=program) as server:
        yield server


def test_a_full_queue_refuses_and_disconnects_free_it(small, tmp_path):
    client, address = small.client(), urlsplit(small.url)
    next(stream := client.completions.create(stream=True, **REQUEST))
    (tmp_path / "hold").touch()
    waiting = []
    for streamed in (True, False):
        body = json.dumps({"model": "model", "prompt": [5], "n": 2, "stream": streamed})
        head = f"Authorization: Bearer {KEY}\r\nContent-Type: application/json\r\nHost: a\r\n"
        waiting.append(socket.create_connection((address.hostname, address.port)))
        request = f"POST /v1/completions HTTP/1.1\r\n{head}Content-Length: {len(body)}\r\n\r\n"
        waiting[-1].sendall((request + body).encode())
    eventually(lambda: small.metric("open_choices") == 5)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        client.completions.create(**REQUEST)
    with pytest.raises(openai.BadRequestError, match="at most 5"):
        client.completions.create(n=6, **REQUEST)

    for connection in (stream, *waiting):
        connection.close()
    eventually(lambda: small.metric("requests_total", ending="cancelled") == 3)
    (tmp_path / "hold").unlink()
    assert (
        client.completions.create(n=5, **REQUEST | {"max_tokens": 2}).usage.completion_tokens == 10
    )
    assert small.metric("open_choices") == 0 and "Traceback" not in small.log.read_text()


def test_sigterm_lets_running_requests_finish(small):
    next(stream := small.client().completions.create(stream=True, **REQUEST))
    small.process.terminate()
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 588 + ["length"]
    assert small.process.wait(60) == 0


def test_an_idle_connection_stays_open_and_does_not_delay_shutdown(tiny_engine, tmp_path):
    with (
        serving(tiny_engine, "cpu", tmp_path) as server,
        closing(HTTPConnection(urlsplit(server.url).netloc)) as connection,
    ):
        for pause in (0, 6):  # uvicorn by itself closes it after 5 seconds
            time.sleep(pause)
            connection.request("GET", "/health")
            with connection.getresponse() as response:
                assert response.status == 200
                response.read()
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_after_a_fatal_error_every_request_ends_and_health_fails(small, tmp_path):
    client = small.client()
    next(stream := client.completions.create(stream=True, **REQUEST))
    (tmp_path / "hold").touch()
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(client.completions.create, stream=n < 2, **REQUEST) for n in range(4)]
        eventually(lambda: small.metric("open_choices") == 5)
        assert small.fetch("/health")[0] == 200
        (tmp_path / "fail").touch()
        with pytest.raises(openai.APIError, match=r"bus|ILLEGAL_ADDRESS"):
            list(stream)
        for other in others:
            with pytest.raises(openai.APIError, match=r"bus|ILLEGAL_ADDRESS"):
                list(other.result())
    assert small.fetch("/health")[0] == 503
    with pytest.raises(openai.InternalServerError, match="must be restarted"):
        client.completions.create(**REQUEST)


def test_a_taken_port_or_an_empty_key_is_refused_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            (("--port", str(taken.getsockname()[1])), "Cannot listen on 127.0.0.1"),
            (("--api-key", ""), "The API key is empty"),
        ]:
            command = sys.executable, "-m", "trtgen", "serve", "no-such-engine", *options
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 1 and done.stderr.startswith(f"Error: {words}")


def test_a_server_that_speculates_streams_the_same_tokens(tiny_engine, tiny, device, tmp_path):
    options = {"logit_bias": {7: 9, 8: 9}, "temperature": 1, "seed": 1, "logprobs": 0}
    expected = tiny.generate([5], max_new_tokens=80, **options).logprobs
    with serving(tiny_engine, device, tmp_path, "--speculate", "ngram") as server:
        request = {"model": "model", "prompt": [5], "max_tokens": 80, "stream": True}
        chunks = server.client().completions.create(**request, **options)
        logprobs = [p for chunk in chunks for p in chunk.choices[0].logprobs.token_logprobs]
    assert logprobs == pytest.approx(expected, abs=1e-3)
