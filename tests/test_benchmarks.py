import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import LLAMA, VOCABULARY, save, tiny_model, with_tokenizer
from trtgen import host

import speculation
import speed_report
from models import write_random_checkpoint
from racers import Case, Outcome


def run(benchmark, *arguments):
    script = Path(__file__).parents[1] / "benchmarks" / f"{benchmark}.py"
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_jitter(folder, *arguments):
    small = (
        "--device cpu --dtype float32 --gaps 30 --seconds 0.5 --prompt-tokens 240 --new-tokens 12"
    )
    outputs = "--json", folder / "out.json", "--plot", folder / "out.png"
    table = run("jitter", *small.split(), "--max-context", "300", *outputs, *arguments)
    return table, json.loads((folder / "out.json").read_text())["rows"]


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


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads Linux's counters")
def test_speed_runs_small_and_all_contestants_agree(tmp_path):
    config = {"model_type": "llama", "vocab_size": VOCABULARY, **LLAMA}
    write_random_checkpoint(config, random := tmp_path / "random")
    models = save(tiny_model("gpt_bigcode"), tmp_path / "tiny"), random
    small = "--device cpu --dtype float32 --batches 1 2 --positions 60 --seconds 0 --speculate"
    table = run("speed", *small.split(), "--json", tmp_path / "out.json", "--models", *models)
    results = json.loads((tmp_path / "out.json").read_text())
    assert not results["problems"] and len(results["steps"]) == 4
    for step in results["steps"]:
        assert step["disagreement"].pop("trtgen-int8") < 0.1 and step["gain"] > 0
        assert len(step["disagreement"]) == (5 if step["batch"] == 1 else 4)
        assert max(step["disagreement"].values()) < 1e-3
        assert f"{step['trtgen']:.3f}" in table


def test_speculation_counts_only_answers_that_do_not_loop(tmp_path, monkeypatch):
    poem = list(range(30))
    assert speculation.loops([], poem * 2) and speculation.loops(poem, poem * 2)
    assert not speculation.loops(poem, poem) and not speculation.loops(poem * 2, poem * 2)

    monkeypatch.setattr(speculation, "NEW_TOKENS", 8)
    monkeypatch.setattr("trtgen.runtime.speculation._may_pay", lambda *_: True)
    model = with_tokenizer(save(tiny_model("gpt2"), tmp_path / "tiny"))
    rows = speculation.Speculation(f"{model}={model}", "cpu", "float32", tmp_path).run()
    assert [row["work"] for row in rows] == ["quoting", "open-ended"]
    for row in rows:
        assert (row["counted"], row["same"], row["accepted"]) == ("8 of 8", 8, 1)


def test_speed_reports_no_time_for_wrong_logits():
    case, (right, wrong) = Case(1, 60), np.random.default_rng(0).normal(size=(2, 500))
    rows = [
        {"model": "m", "contestant": name, "outcomes": {case: Outcome(1.0, logprobs)}}
        for name, logprobs in {"transformers": right, "trtgen": wrong}.items()
    ]
    results = speed_report.summarize(rows, {("m", case): 1.0})
    assert "trtgen" not in results["steps"][0] and "logits are off" in results["problems"][0]


def test_serving_runs_small_and_every_request_has_one_ending(tmp_path):
    model = save(tiny_model("gpt2", n_positions=1024), tmp_path / "tiny")
    small = "--device cpu --rates 20 --seconds 0.3 --max-batch 4 --soak 200"
    table = run(
        "serving",
        *small.split(),
        "--json",
        tmp_path / "out.json",
        "--engines",
        tmp_path / "engines",
        "--models",
        model,
    )
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results["traffic"]) == 11 and "long prompts arrive" in table
    counts = {"length": 180, "cancelled": 10, "refused": 10, "other": 0, "counted": 200, "open": 0}
    assert counts.items() <= results["soak"][-1].items()
