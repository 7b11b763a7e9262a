import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

KEY = "a key"


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: os.PathLike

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


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@contextmanager
def serving(engine, device, folder, *options, program=("-m", "trtgen"), key=KEY):
    """The real command, on a free port of the loopback interface."""
    command = sys.executable, *program, "serve", engine, "--device", device, "--name", "model"
    log, variables = folder / "server.log", os.environ | ({"TRTGEN_API_KEY": key} if key else {})
    with log.open("w") as file:
        process = subprocess.Popen(
            [*command, "--port", "0", *options], stdout=file, stderr=file, env=variables
        )

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127.0.0.1:\d+", log.read_text())

    try:
        yield Server(eventually(address, 600)[0], process, log)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(smollm_engine, device, tmp_path_factory):
    with serving(smollm_engine, device, tmp_path_factory.mktemp("server")) as server:
        yield server
