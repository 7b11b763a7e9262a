"""Signals, and parts that die."""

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

from tests.loaders import with_plans
from tests.serve.servers import REQUEST, eventually, post, running, serving


def test_sigterm_lets_running_requests_finish(tiny_engine, device, tmp_path):
    with serving(with_plans(tiny_engine, device), device, tmp_path, limits={}) as server:
        next(stream := server.client().completions.create(stream=True, **REQUEST))
        for process in [server.process, *(children := server.children())]:  # as systemd does
            process.terminate()
        assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 588 + ["length"]
        assert server.process.wait(60) == 0
        eventually(lambda: not running(children))


def test_no_process_outlives_a_front_end_that_is_killed(chat_engine, tmp_path):
    with serving(chat_engine, "cpu", tmp_path, limits={"JOB_SECONDS": 3}) as server:
        next(stream := server.client().completions.create(stream=True, **REQUEST))
        children, workers = server.children(), server.workers()
        before = sum(worker.cpu_times().user for worker in workers)
        messages = [{"role": "user", "content": "power"}]
        with stream, server.connect(post("chat/completions", messages=messages)):
            eventually(lambda: sum(worker.cpu_times().user for worker in workers) > before + 0.3)
            server.process.kill()
        assert len(children) >= 4
        eventually(lambda: not running(children), 30)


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


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda server: server.log.with_name("fail").touch(), "fell off the bus"),
        (lambda server: server.model_process().kill(), "process that runs the model died"),
        (lambda server: server.model_process().suspend(), "not finished a step in 4 seconds"),
    ],
    ids=["device", "killed", "stuck"],
)
def test_when_the_model_fails_every_request_ends_and_the_server_exits_with_the_cause(
    fault, words, tiny_engine, tmp_path
):
    with serving(tiny_engine, "cpu", tmp_path, limits={"STEP_SECONDS": 4}) as server:
        create = server.client().completions.create
        children = server.children()
        next(stream := create(stream=True, **REQUEST))
        with ThreadPoolExecutor(4) as pool, server.steering("hold"):
            others = [pool.submit(create, stream=n < 2, **REQUEST) for n in range(4)]
            eventually(lambda: server.metric("open_choices") == 5)
            assert server.fetch("/health")[0] == 200
            fault(server)
            with pytest.raises(openai.APIError, match=words):
                list(stream)
            for other in others:
                with pytest.raises(openai.APIError, match=words):
                    list(other.result())
        assert server.process.wait(60) == 1
        last_line = server.log.read_text().splitlines()[-1]
        assert last_line.startswith("Error: The server must be restarted") and words in last_line
        eventually(lambda: not running(children))


def test_what_keeps_the_server_from_starting_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            (("--port", str(taken.getsockname()[1])), "Cannot listen on 127.0.0.1"),
            (("--api-key", ""), "The API key is empty"),
            (("--port", "0", "--device", "tpu"), "device must be"),  # The model process finds it.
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
