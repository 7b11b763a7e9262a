"""Starting the real server for a test, and talking to it."""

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
from prometheus_client.parser import text_string_to_metric_families

KEY = "a key"
ORIGIN = "https://pages.example"
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
STEERED = "-c", "from tests.serve import steered; steered.main()"
REQUEST = {"model": "model", "prompt": [5], "max_tokens": 590, "extra_body": {"ignore_eos": True}}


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

    def model_process(self):
        """Only a steered server tells which one it is."""
        return psutil.Process(int(self.log.with_name("pid").read_text()))

    def workers(self):
        return [child for child in self.children() if child != self.model_process()]

    @contextmanager
    def steering(self, name):
        self.log.with_name(name).touch()
        try:
            yield
        finally:
            self.log.with_name(name).unlink()


@dataclass
class Script:
    """Tells the model of a steered server what to say, and shows what it was asked."""

    server: Server
    tokenizer: object

    def say(self, *answers):
        """Each of the next requests gets one of these texts."""
        tokens = [[*self.tokenizer.encode(text), self.tokenizer.eos_token_id] for text in answers]
        self.server.log.with_name("answers").write_text(json.dumps(tokens))

    def prompt(self):
        """The text of the latest prompt."""
        return self.tokenizer.decode(json.loads(self.server.log.with_name("prompt").read_text()))


def call(name, **arguments):
    """A tool call as the scripted server's model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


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
