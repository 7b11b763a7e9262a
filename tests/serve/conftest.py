import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.checkpoints import save, with_tokenizer
from tests.inputs.templates import tokenizer_for
from trtgen import build

KEY, ORIGIN = "a key", "https://pages.example"
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
STEERED = "-c", "from tests.serve import steered; steered.main()"
REQUEST = {"model": "model", "prompt": [5], "max_tokens": 590, "extra_body": {"ignore_eos": True}}

# Three messages make it run away: in Python, in one call that holds the GIL, or with memory.
TEMPLATE = """
{%- set text, kept = messages[0].content, namespace(list=[]) %}
{%- if text == "loop" %}
  {%- for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{%- elif text == "power" %}{{ 9 ** (text | length * 10 ** 8) }}
{%- elif text == "memory" %}
  {%- for a in range(200) %}{% set kept.list = kept.list + [text * 10 ** 6] %}{% endfor %}
  {%- for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{%- endif %}{{ text }}"""


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, key=KEY, kind=openai.OpenAI):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def fetch(self, path, body=None, **headers):
        """The status and the text, without a client in between."""
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
        try:
            response = urlopen(Request(self.url + path, body, headers), timeout=120)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"trtgen_{name}" and s.labels == labels)

    def connect(self, data=b""):
        """A connection that has sent `data`, and has little room for what it does not read."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", urlsplit(self.url).port))
        connection.sendall(data)
        return connection

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def loop(self):
        """The loop's process, in a steered server."""
        return psutil.Process(int(self.log.with_name("loop").read_text()))

    def workers(self):
        return [child for child in self.children() if child != self.loop()]

    @contextmanager
    def steering(self, name):
        self.log.with_name(name).touch()
        try:
            yield
        finally:
            self.log.with_name(name).unlink()


def post(route="completions", **fields):
    """A request as it is on the wire."""
    body = json.dumps({"model": "model"} | fields)
    head = f"Authorization: Bearer {KEY}\r\nContent-Type: application/json\r\nHost: a\r\n"
    return f"POST /v1/{route} HTTP/1.1\r\n{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def until_closed(connection):
    """All that the server sends."""
    received = b""
    with connection, suppress(ConnectionError):
        while data := connection.recv(2**16):
            received += data
    return received


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return alive


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@contextmanager
def serving(engine, device, folder, *options, limits=None, key=KEY):
    """The real command, on a free port of the loopback interface. With `limits`, it is steered."""
    program = ("-m", "trtgen") if limits is None else STEERED
    command = sys.executable, *program, "serve", engine, "--device", device, "--name", "model"
    log, variables = folder / "server.log", os.environ | ({"TRTGEN_API_KEY": key} if key else {})
    variables |= {"STEERED_FOLDER": str(folder), "STEERED_LIMITS": json.dumps(limits)}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    options = "--port", "0", "--kv-cache-memory", "3e8", *options  # other tests share the GPU
    with log.open("w") as file:
        process = subprocess.Popen([*command, *options], stdout=file, stderr=file, env=variables)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127.0.0.1:\d+", log.read_text())

    try:
        yield Server(eventually(address, 600)[0], process, log)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def chat_engine(model, tmp_path_factory):
    """A tiny model, with a chat template that can run away."""
    folder = with_tokenizer(save(model, tmp_path_factory.mktemp("checkpoint")))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return build(folder, tmp_path_factory.mktemp("engine"), dtype="float32", max_batch=3)


@pytest.fixture(scope="module")
def server(smollm_engine, device, tmp_path_factory):
    with serving(smollm_engine, device, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="session")
def speller():
    """A tokenizer with a token for each byte and marker, and a template for tools."""
    tokenizer = tokenizer_for("Hermes")
    tokenizer.add_tokens(INFILL, special_tokens=True)
    return tokenizer


@pytest.fixture(scope="session")
def spelling_server(spelling_model, speller, device, tmp_path_factory):
    """A tiny model with that tokenizer. The template comes from the command line."""
    folder = save(spelling_model, tmp_path_factory.mktemp("checkpoint"))
    speller.save_pretrained(folder)
    template = (folder / "chat_template.jinja").rename(folder / "tools.jinja")
    engine = build(folder, tmp_path_factory.mktemp("engine"), dtype="float32", max_batch=3)
    options = "--chat-template", template, "--allow-origin", f"{ORIGIN}/"
    with serving(engine, device, tmp_path_factory.mktemp("server"), *options) as server:
        yield server


@pytest.fixture
def agent(spelling_server):
    """A client that holds each response to OpenAI's types."""
    with spelling_server.client() as client:
        client._strict_response_validation = True
        yield client
    assert "Traceback" not in spelling_server.log.read_text()


@pytest.fixture
def saying(speller):
    """Options with which the model says these tokens, none of which may be in the prompt."""

    def options(*names):
        ids = speller.convert_tokens_to_ids(list(names))
        bias = {token: 85 - 15 * place for place, token in enumerate(ids)}
        # The prompt has the end token, so with the penalty it comes next.
        return {"logit_bias": bias | {speller.eos_token_id: 100}, "repetition_penalty": 4}

    return options
