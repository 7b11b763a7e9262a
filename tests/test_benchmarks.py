import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.checkpoints import LLAMA, save, tiny_model, with_tokenizer
from trtgen import Generator, host

import page
import speculation
import speed
from harness.checkpoints import find_model, shape
from harness.random_weights import write_random_checkpoint
from harness.report import Report, Table
from harness.scenarios import plan_for
from harness.traffic import Outcome as Answer
from harness.traffic import highest_rate, summarize
from harness.turns import take_turns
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


def test_speed_runs_small_and_agrees_with_transformers(run, llama):
    rows = run("speed", llama, "--cases 1@60 3@550 1@9000 --seconds 0")
    assert {(row["batch"], row["position"]) for row in rows} == {(1, 60), (3, 550)}
    assert sum(row["step"] > 0 for row in rows) == 2 * 3
    assert all(row["logit error"] < 1e-3 for row in rows if row["peer"] == "trtgen")


def test_speed_does_not_count_the_time_of_wrong_logits():
    right, wrong = np.random.default_rng(0).normal(size=(2, 500))
    assert speed.verdict(dict(enumerate(right[:20])), right) == {"logit error": 0}
    assert "does not count" in speed.verdict(dict(enumerate(wrong[:20])), right)["error"]


SHAPES = ["llama-8b-int4", "llama-8b-fp8", *page.NEW, *page.FAMILIES, "llama-like-phi-2"]


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_runs_when_it_is_made_small(name, tmp_path):
    config = shape(f"{name}-4-layers")
    small = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 128, "pad_token_id": 0}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    small |= {"moe_intermediate_size": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    small |= {n: v for n, v in [("num_experts", 8), ("partial_rotary_factor", 0.5)] if n in config}
    small |= {"vocab_size_per_layer_input": 300} if name.startswith("gemma4") else {}
    text = config.get("text_config")
    write_random_checkpoint(config | ({"text_config": text | small} if text else small), tmp_path)
    with Generator(tmp_path, "cpu", max_context=64) as generator:
        assert 0.01 < np.std(generator.logits([1, 2, 3])) < 1


def test_shapes_have_their_published_sizes_and_room_for_their_cases():
    billions = {"qwen3-30b-a3b": 30.5, "gpt-oss-20b": 20.9, "qwen3.5-4b": 4.2, "llama-8b-int4": 8.0}
    models = {name: find_model(name, None, "cuda") for name in billions}
    assert {name: round(m.parameters / 1e9, 1) for name, m in models.items()} == billions
    assert round(models["gpt-oss-20b"].weight_bytes / 1e9, 1) == 13.8
    hybrid = plan_for(models["qwen3.5-4b"], ["mixed"], 1, None)
    assert hybrid.cache_bytes > 128 * (24 * 32 * 128 * 128 * 4 + 600 * 32 * 2**10)
    windowed = find_model("olmo3-7b-6-layers", None, "cuda")
    small = windowed._replace(positions=384, settings={"max_context": 384, "max_batch": 1})
    assert 6 * 384 * 2**14 < plan_for(small, ["lone"], 1, None).cache_bytes < 2 * 2**30


def test_checkpoints_share_the_files_that_are_the_same(tmp_path):
    for layers in (1, 2):
        config = {"model_type": "llama", "vocab_size": 300, **LLAMA, "num_hidden_layers": layers}
        write_random_checkpoint(config, tmp_path / str(layers))
    assert sorted(p.stat().st_nlink for p in tmp_path.glob("2/*.safetensors")) == [1, 2, 2, 2, 2]


def test_workers_load_together_if_they_fit_and_are_stopped_in_the_turns_of_others():
    def start(seconds):
        workers[seconds] = Worker("subprocess:call", ["sleep", str(seconds)])
        return workers[seconds]

    workers, turns = {}, take_turns({600: 1, 0.5: 1, 0: 1}, 2, start, limit=3)
    assert next(turns)[0] == 0.5 and 0 not in workers
    slow = psutil.Process(workers[600].process.pid)
    time.sleep(0.2)
    assert {p.status() for p in (slow, *slow.children())} == {psutil.STATUS_STOPPED}
    assert [(job, worker.has_answered()) for job, worker, _ in turns] == [(0, True), (600, False)]
    assert not slow.is_running()


def test_a_stall_counts_when_the_client_leaves_during_it():
    stalled = Answer(0, ended=3, times=[0.5, 0.75, 1], endings=["cancelled"])
    assert summarize([stalled])["ITL max"] == 2000


def test_the_prompts_of_a_batch_share_no_block(llama):
    with Generator(llama, "cpu") as generator:
        results = generator.generate(speed.Case(4, 200).prompts, max_new_tokens=1)
    assert [result.cached_tokens for result in results] == [0] * 4


def test_what_runs_beside_vllm_needs_no_trtgen():
    script = "import sys, harness.scenarios, harness.worker, peers.engines; sys.modules['trtgen']"
    child = Python().start("-c", script, stderr=subprocess.PIPE)
    assert b"KeyError: 'trtgen'" in child.communicate()[1]


def test_start_times_a_first_and_a_later_load(run, llama):
    first, later = run("start", llama, "--dtype float32")
    assert (first["start"], later["start"]) == ("first", "later")
    assert first["seconds"] > 0 and later["host MiB"] > 20


def test_workloads_run_small_and_a_peer_that_fails_costs_only_its_rows(run, llama):
    cases = (
        "lone,step-8,mixed,mixed-long,ttft-512,ttft-8000,arrivals,chats,sweep,guessing,verify,http"
    )
    flags = f"--seconds 0.1 --requests 3 --side-by-side --vllm {sys.executable}"
    rows = run("workloads", f"{llama}:{cases}", f'{flags} --vllm-settings {{"unknown":1}}')
    assert [row["peer"] for row in rows if "error" in row] == ["vllm"]
    rows = {row["case"]: row for row in rows if "case" in row}
    assert len(rows) == 19 and "ttft-8000" not in rows and rows["step-8"]["step"] > 0
    assert [rows[case]["requests"] for case in ("mixed", "chats")] == [3, 15]
    assert len(rows["http"]["probes"]) == 5 and rows["verify-8x4"]["plain"] > 0


def test_the_page_compares_the_latest_rows_of_one_device(tmp_path, monkeypatch, capsys):
    def save(name, device, *rows):
        named = (
            dict(zip(("model", "case", "peer"), row[:3], strict=True)) | row[3] for row in rows
        )
        (tmp_path / name).write_text("\n".join(map(json.dumps, [{"device": device}, *named])))
        return str(tmp_path / name)

    first = save(
        "first",
        "H100",
        ("llama-8b", "mixed", "trtgen", {"tokens/s": 10.0}),
        ("llama-8b", "mixed", "vllm", {"tokens/s": 1000.0}),
        ("llama-8b", "step-8", "trtgen", {"step": 6.0}),
        ("llama-8b", "sweep-4", "trtgen", {"tokens/s": 500.0, "ITL p99": 9.0}),
        ("llama-8b-int4", "step-8", "trtgen", {"step": 4.0}),
    )
    later = save("later", "H100", ("llama-8b", "mixed", "trtgen", {"tokens/s": 950.0}))
    other = save("other", "H200", ("llama-8b", "mixed", "vllm", {"tokens/s": 2000.0}))
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path), "--rows", first, later, other])
    page.main()
    text = " ".join(capsys.readouterr().out.split())
    assert "| 950 | 1,000 | 0.950 | at least 0.9 | yes |" in text
    assert "| 4.00 | 6.00 | 1.50 | at least 1.6 | **no** |" in text
    assert (tmp_path / "sweep-1.png").read_bytes().startswith(b"\x89PNG")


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
    assert not [row for row in rows if "error" in row] and len(rows) == 4 * 17 + 16 + 4 + 2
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
