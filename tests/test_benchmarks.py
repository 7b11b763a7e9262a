import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import LLAMA, save, tiny_model, with_tokenizer
from trtgen import Generator, host

import speculation
import speed
from harness.checkpoints import write_random_checkpoint
from harness.report import Report, Table
from harness.steps import Case, Outcome
from harness.traffic import Outcome as Answer
from harness.traffic import highest_rate, summarize
from harness.worker import Python, Worker

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read Linux's counters")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_random_checkpoint({"model_type": "llama", "vocab_size": 1000, **LLAMA}, folder)
    return folder


@pytest.fixture(scope="module")
def bigcode(tmp_path_factory):
    return save(tiny_model("gpt_bigcode"), tmp_path_factory.mktemp("bigcode"))


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    """Gives a benchmark's rows. Its tables are printed and saved alike."""

    def run(benchmark, model, flags):
        script, out = ROOT / "benchmarks" / f"{benchmark}.py", tmp_path / "out"
        command = [sys.executable, script, "--device=cpu", "--out", out, "--models", model]
        engines = {"TRTGEN_ENGINES": str(tmp_path_factory.getbasetemp() / "benchmark-engines")}
        done = subprocess.run(
            [*command, *flags.split()], capture_output=True, text=True, env=os.environ | engines
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith(next(out.glob("*.md")).read_text())
        return list(map(json.loads, next(out.glob("*.jsonl")).read_text().splitlines()))[1:]

    return run


def test_jitter_runs_every_condition_and_all_peers_agree(run, bigcode, tmp_path):
    small = "--gaps 20 --seconds 0.1 --prompt-tokens 580 --new-tokens 12 --quota 0.5"
    rows = run("jitter", bigcode, f"{small} --peers trtgen by-hand trtgen-on-export transformers")
    assert len(rows) == 4 * 5 + 7 + 2 * 2
    for row in rows:
        if "error" in row:
            assert row["condition"].endswith("quota") and "docker run --cpus" in row["error"]
            continue
        if row["condition"].startswith("reported"):
            assert row["peer"] == "by-hand" or (row["same tokens"] == 200 and row["of by-hand"] > 0)
        else:
            assert row["peer"] == "trtgen" or row["same tokens"] == 12
        assert row["count"] == len(row["gaps"]) and round(row["max"], 4) == max(row["gaps"])
        assert row["max"] > 100 or not row["condition"].startswith("pause")
    assert next(tmp_path.glob("out/*.png")).read_bytes().startswith(b"\x89PNG")
    assert not list(host.CGROUPS.glob("**/trtgen-benchmark-*"))


def test_a_peer_that_fails_costs_only_its_own_rows(run, llama):
    choices = "--peers trtgen-on-export trtgen --gaps 5 --conditions quiet quota --quota"
    loading, quiet, quota = run("jitter", llama, f"{choices} {os.cpu_count()}")
    assert "GPT-2 and GPTBigCode models only" in loading["error"] and quiet["count"] == 5
    assert "needs a host with more" in quota["error"]


def test_speed_runs_small_and_all_peers_agree(run, llama):
    rows = run("speed", llama, f"--cases 1@60 3@1100 1@9000 --seconds 0 --baseline {ROOT}")
    assert {(row["batch"], row["position"]) for row in rows} == {(1, 60), (3, 550)}
    assert sum(row.get("step", 0) > 0 for row in rows) == 2 * len(speed.PEERS) - 1
    checked = [row for row in rows if "step" not in row]
    assert len(checked) == 11
    for row in checked:
        assert row["logit error"] < (0.1 if row["peer"] == "trtgen-int8" else 1e-3)


def test_speed_does_not_count_the_time_of_wrong_logits():
    right, wrong = (Outcome([1.0], x) for x in np.random.default_rng(0).normal(size=(2, 500)))
    assert speed.verdict("trtgen", right, right) == {"logit error": 0}
    assert "does not count" in speed.verdict("trtgen", wrong, right)["error"]


def test_a_stall_counts_when_the_client_leaves_during_it():
    stalled = Answer(0, ended=3, times=[0.5, 0.75, 1], endings=["cancelled"])
    assert summarize([stalled])["ITL max"] == 2000


def test_the_prompts_of_a_batch_share_no_block(llama):
    with Generator(llama, "cpu") as generator:
        results = generator.generate(Case(4, 200).prompts, max_new_tokens=1)
    assert [result.cached_tokens for result in results] == [0] * 4


def test_a_baseline_is_the_other_checkout(tmp_path):
    shutil.copytree(ROOT / "trtgen", tmp_path / "trtgen")
    with Worker("importlib.resources:files", "trtgen", python=Python(checkout=tmp_path)) as worker:
        assert worker.call("as_posix") == str(tmp_path / "trtgen")


def test_what_runs_beside_vllm_needs_no_trtgen():
    script = "import sys, harness.scenarios, harness.worker, peers.engines; sys.modules['trtgen']"
    child = Python().start("-c", script, stderr=subprocess.PIPE)
    assert b"KeyError: 'trtgen'" in child.communicate()[1]


def test_start_times_a_first_and_a_later_load(run, llama):
    first, later = run("start", llama, "--dtype float32")
    assert (first["start"], later["start"]) == ("first", "later")
    assert first["seconds"] > 0 and later["host MiB"] > 20


def test_workloads_run_small(run, llama):
    load, *rows = run("workloads", llama, "--seconds 0.2 --requests 3 --kv-tokens 16384")
    requests = {row["case"]: row.get("requests") for row in rows}
    assert "error" not in load and len(rows) == 8 and "ttft-1000" not in requests
    assert (requests["mixed"], requests["chats"], requests["those arrivals"]) == (3, 15, 2)


def test_the_highest_rate_is_the_last_that_stays_steady():
    def send_at(traffic, rate):
        gap = 0.001 if rate < 100 else 0.004
        return [Answer(0, 1, times=[0.1, 0.1 + gap], endings=["length"])]

    assert 100 / 1.17 < highest_rate("", 1024, {"ITL p50": 1.0}, send_at)["rate"] < 100


def test_serving_runs_small_and_every_request_has_one_ending(run, llama):
    rows = run("serving", llama, "--seconds 0.3 --streams 4 --good 2 --processes 2 --soak 200")
    counts = {"length": 180, "cancelled": 10, "refused": 10, "other": 0, "counted": 200, "open": 0}
    assert counts.items() <= [row for row in rows if "counted" in row][-1].items()
    got = {row["beside"]: row.get("they got") for row in rows if "beside" in row}
    assert len(got) == 7 and got["unfinished-headers"] == "unread x200"
    assert not any("200 x" in got[kind] for kind in ("invalid-body", "looping-template"))


def test_features_run_through_every_interface(run, llama):
    rows = run("features", llama, "--batches 2 --new-tokens 3 --repeats 1 --loads ngram")
    failed = [(row["interface"], row["feature"]) for row in rows if "error" in row]
    assert set(failed) <= {("http", "200-stops")} and len(rows) == 5 * 17 + 4 + 2
    assert all(row["over plain"] == 1 for row in rows if row["feature"] == "plain")


def test_speculation_counts_only_answers_that_do_not_loop(run, bigcode):
    poem = list(range(30))
    assert speculation.loops([], poem * 2) and speculation.loops(poem, poem * 2)
    assert not speculation.loops(poem, poem) and not speculation.loops(poem * 2, poem * 2)

    model = with_tokenizer(bigcode)
    (row,) = run("speculation", f"{model}={model}", "--new-tokens 8 --cases quoting")
    assert (row["counted"], row["same tokens"]) == ("8 of 8", 8)


def test_a_table_compares_each_peer_with_trtgen(tmp_path):
    report, table = Report(tmp_path / "out", {}), Table("Steps", ("case", "peer"), ("step",))
    for case, peer, step in ("a", "other", 4.0), ("b", "trtgen", 3.0), ("a", "trtgen", 1.0):
        report.add(table, {"case": case, "peer": peer, "step": step})
    assert "| a    | other  | 4.00 (0.25x) |\n| a    | trtgen | 1.00 " in report.markdown()
