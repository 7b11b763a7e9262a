"""Each request's id, its line in the log, and its part in the metrics."""

import logging
import os
import re

import openai
import pytest

from tests.serve.servers import eventually
from trtgen.serve import request_log

REQUEST = {"model": "model", "prompt": "a secret", "temperature": 0}


def line_of(server, request_id):
    def lines():
        return [
            line for line in server.log.read_text().splitlines() if f" id={request_id} " in line
        ]

    (line,) = eventually(lines)
    return line


@pytest.mark.parametrize("streamed", [False, True])
def test_a_request_has_one_line_without_its_text(scripted_server, script, streamed):
    script.say("hidden")
    names = "queue_seconds_count", "request_seconds_count"
    before = [scripted_server.metric(name) for name in names]
    with scripted_server.client() as client:
        raw = client.completions.with_raw_response.create(stream=streamed, **REQUEST)
        raw.http_response.read()
    counts = "prompt_tokens=8 cached_tokens=0 completion_tokens=7"
    times = r"queue_ms=[\d.]+ first_token_ms=[\d.]+ total_ms=[\d.]+"
    expected = (
        rf"INFO POST /v1/completions id=\w{{32}} status=200 ending=finished {counts} {times}$"
    )
    assert re.search(expected, line_of(scripted_server, raw.headers["X-Request-Id"]))
    assert not re.search("secret|hidden|/metrics", scripted_server.log.read_text())
    assert [scripted_server.metric(name) - 1 for name in names] == before


def test_an_id_is_echoed_unless_it_could_forge_a_line(spelling_server):
    def id_after(given):
        with spelling_server.client("wrong") as client, pytest.raises(openai.APIError) as raised:
            client.models.retrieve("a\nb status=200", extra_headers={"X-Request-Id": given})
        return raised.value.request_id

    assert id_after("trace-1.a") == "trace-1.a"
    line = line_of(spelling_server, "trace-1.a")
    assert "GET /v1/models/a%0Ab%20status%3D200 id=trace-1.a status=404" in line
    for given in "a status=200", "a" * 129:
        assert re.fullmatch(r"\w{32}", id_after(given))


def test_a_log_that_nobody_reads_holds_nothing_up(monkeypatch):
    reading, writing = os.pipe()
    write = os.write
    monkeypatch.setattr(request_log, "MAX_WAITING_LINES", 10)
    monkeypatch.setattr(os, "write", lambda fd, data: write(writing if fd == 2 else fd, data))
    handler = request_log.BackgroundHandler()
    for _ in range(100):
        handler.emit(logging.makeLogRecord({"msg": "a" * 2**17}))
    handler.close()
    assert len(handler._lines) <= 10
    with os.fdopen(reading, "rb") as stream:
        assert stream.readline().endswith(b"a\n")
    handler.close()  # The closed pipe has ended the write that was blocked.
    os.close(writing)
