"""The example's config file on a local Ray, with two replicas on the CPU."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest
import yaml

from tests.serve.servers import KEY, Server, eventually, running

REQUEST = {"model": "model", "prompt": [5], "temperature": 0, "extra_body": {"ignore_eos": True}}

# What `serve run` does, on a Ray that stays on the loopback interface.
DEPLOY = """
import sys, ray
from ray.serve.scripts import cli
ray.init(num_cpus=4, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=10**8, namespace="serve")
cli(["run", sys.argv[1]])
"""


@pytest.fixture
def cluster(tiny_engine, tmp_path):
    config = yaml.safe_load((Path(__file__).parents[2] / "examples/ray_serve.yaml").read_text())
    with socket.create_server(("127.0.0.1", 0)) as free:
        config["http_options"]["port"] = port = free.getsockname()[1]
    (application,) = config["applications"]
    application["args"] = {"engine": str(tiny_engine), "device": "cpu", "name": "model"}
    application["deployments"][0]["autoscaling_config"] |= {"min_replicas": 2, "max_replicas": 2}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))

    variables = os.environ | {"TRTGEN_API_KEY": KEY, "RAY_USAGE_STATS_ENABLED": "0"}
    with (tmp_path / "ray.log").open("w") as log:
        command = sys.executable, "-c", DEPLOY, tmp_path / "serve.yaml"
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=variables)
    try:
        yield Server(f"http://127.0.0.1:{port}", process, tmp_path / "ray.log")
    finally:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                each.kill()
        process.wait()


def replicas(cluster):
    assert cluster.process.poll() is None, cluster.log.read_text()
    found = []
    for child in cluster.process.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("ServeReplica" in " ".join(child.cmdline()))
    return found


def test_a_replica_that_dies_under_load_hangs_nothing_and_is_replaced(cluster):
    client = cluster.client()

    def count(tokens):
        return client.completions.create(max_tokens=tokens, **REQUEST).usage.completion_tokens

    def both_serve():
        """Each replica has metrics of its own, so two different times of birth show two."""
        with suppress(OSError, openai.APIError):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(count, [2] * 4))
            births.add(cluster.metric("requests_created", ending="finished"))
        return len(replicas(cluster)) == 2 and len(births - {0}) == 2

    def keep_streaming():
        while not stop.is_set():
            try:
                stream = client.completions.create(max_tokens=590, stream=True, **REQUEST)
                endings.append([chunk.choices[0].finish_reason for chunk in stream][-1])
            except Exception as error:
                endings.append("hang" if "Timeout" in type(error).__name__ else "error")

    births, endings, stop = set(), [], threading.Event()
    eventually(both_serve, 300)
    with pytest.raises(openai.AuthenticationError):
        cluster.client("wrong").models.list()
    listed = client.models.with_raw_response.list(extra_headers={"X-Request-Id": "mine"})
    assert listed.headers.get_list("X-Request-Id") == ["mine"]

    orphans = (victim := replicas(cluster)[0]).children()
    with ThreadPoolExecutor(10) as pool:
        try:
            for _ in range(10):
                pool.submit(keep_streaming)
            eventually(lambda: endings)
            victim.kill()
            eventually(lambda: "error" in endings)
        finally:
            stop.set()
    assert len(orphans) >= 4 and eventually(lambda: not running(orphans))
    assert set(endings) == {"length", "error"}
    assert [count(3) for _ in range(10)] == [3] * 10
    eventually(lambda: len(replicas(cluster)) == 2 and victim not in replicas(cluster), 300)
