import json
import os
import subprocess
import sys

import pytest

from tests.checkpoints import LLAMA, save, tiny_model

from harness.processes import BENCHMARKS
from harness.random_weights import write_random_checkpoint

# The benchmarks read Linux's counters.
collect_ignore_glob = [] if sys.platform == "linux" else ["*.py"]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_random_checkpoint({"model_type": "llama", "vocab_size": 1000, **LLAMA}, folder)
    return folder


@pytest.fixture(scope="session")
def bigcode(tmp_path_factory):
    return save(tiny_model("gpt_bigcode"), tmp_path_factory.mktemp("bigcode"))


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    """Runs a benchmark on the CPU and returns its rows. It must print the tables that it saves."""

    def run(benchmark, models, flags):
        out = tmp_path / "out"
        command = [sys.executable, BENCHMARKS / f"{benchmark}.py", "--device=cpu", "--out", out]
        command += ["--models", *str(models).split(), *flags.split()]
        engines = {"TRTGEN_ENGINES": str(tmp_path_factory.getbasetemp() / "benchmark-engines")}
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | engines)
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith(next(out.glob("*.md")).read_text())
        _machine, *rows = map(json.loads, next(out.glob("*.jsonl")).read_text().splitlines())
        return rows

    return run
