import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import save, tiny_model
from trtgen import host

JITTER = Path(__file__).parents[1] / "benchmarks" / "jitter.py"


def run_jitter(folder, *arguments):
    small = (
        "--device cpu --dtype float32 --gaps 30 --seconds 0.5 --prompt-tokens 240 --new-tokens 12"
    )
    outputs = "--json", folder / "out.json", "--plot", folder / "out.png"
    command = [sys.executable, JITTER, *small.split(), "--max-context", "300", *outputs, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads((folder / "out.json").read_text())["rows"]


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads Linux's counters")
def test_jitter_runs_small(tmp_path):
    model = save(tiny_model("gpt_bigcode"), tmp_path / "tiny")
    table, rows = run_jitter(tmp_path, "--models", model, "--quota", "0.5")
    assert len(rows) == 5 * 4 + 3
    for row in rows:
        if "error" in row:
            assert row["condition"] == "quota" and "docker run --cpus" in row["error"]
        else:
            assert row["same_tokens"] == 12
            assert row["gaps"] == len(row["gaps_ms"]) and row["max_ms"] == max(row["gaps_ms"])
    assert "The window grows at position 256" in table
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert not list(host.CGROUPS.glob("**/trtgen-benchmark-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads Linux's counters")
def test_a_contestant_that_fails_costs_only_its_own_rows(checkpoint, tmp_path):
    choices = "--contestants by-hand trtgen --conditions quiet quota --quota"
    table, rows = run_jitter(
        tmp_path, "--models", checkpoint, *choices.split(), str(os.cpu_count())
    )
    assert ["error" in row for row in rows] == [True, False, True, True]
    assert "GPT-2 and GPTBigCode models only" in table and "needs a host with more" in table
