import subprocess
import sys
import time

import psutil
import pytest

from tests.checkpoints import HYBRID, LLAMA

import workloads
from harness.cases import plan_for
from harness.checkpoints import find_model, with_adapters, with_feature, with_head, with_images
from harness.gpu_idle import Kernel, summarize_idle_time
from harness.images import with_encoder
from harness.processes import Python
from harness.random_weights import write_random_checkpoint
from harness.turns import take_turns
from harness.worker import Worker
from peers import DraftCounts
from peers.async_vllm import engine_arguments


def test_workloads_run_small_and_a_peer_that_fails_costs_only_its_rows(run, llama, tmp_path):
    (tmp_path / "trtgen").mkdir()
    (tmp_path / "trtgen/__init__.py").write_text("raise RuntimeError('This is the baseline.')")
    cases = "lone,step-8,mixed,mixed-long,ttft-512,ttft-8000,arrivals,chats,sweep,http"
    cases += ",http-streams,capacity"
    flags = f"--seconds 0.1 --requests 3 --side-by-side --vllm {sys.executable}"
    flags += f" --baseline {tmp_path}"
    rows = run("workloads", f"{llama}:{cases}", f'{flags} --vllm-settings {{"unknown":1}}')
    errors = {row["peer"]: row["error"] for row in rows if "error" in row}
    assert set(errors) == {"vllm", "baseline"} and "This is the baseline." in errors["baseline"]
    rows = {row["case"]: row for row in rows if "case" in row}
    assert len(rows) == 13 and "ttft-8000" not in rows and rows["step-8"]["step"] > 0
    assert [rows[case]["requests"] for case in ("mixed", "chats")] == [3, 15]
    assert len(rows["http"]["probes"]) == 5 and rows["http-streams"]["tokens/s"] > 0
    token_bytes = find_model(str(llama), None, "cpu").token_bytes
    assert rows["capacity"]["tokens/GiB"] * token_bytes == pytest.approx(2**30, rel=0.01)


def test_a_random_head_is_timed_with_all_its_drafts(run, tmp_path):
    llama = tmp_path / "llama"
    config = {"model_type": "llama", "vocab_size": 300, **LLAMA, "num_hidden_layers": 4}
    write_random_checkpoint(config, llama)
    models = f"{llama}+eagle3:draft-8 {llama}+dflash-adaptive:throughput-1,sustained,thread"
    rows = run("workloads", models, "--seconds 0.001")
    assert not [row for row in rows if "error" in row]
    rows = {row["case"]: row for row in rows if "case" in row}
    assert rows["draft-8"]["step"] > 0 and rows["draft-8"]["drafts/step"] > 2
    assert rows["throughput-1"]["drafts/step"] < 15 and rows["sustained"]["ITL mean"] > 0
    assert rows["thread"]["request"] > 0 and rows["thread"]["quiet request"] > 0


def test_both_peers_get_the_random_adapters(run, tmp_path):
    llama = tmp_path / "llama"
    write_random_checkpoint({"model_type": "llama", "vocab_size": 300, **LLAMA}, llama)
    rows = run("workloads", f"{llama}+lora3:mixed", "--requests 4")
    assert [row.get("requests") for row in rows if "case" in row] == [4]

    model = with_adapters(find_model(str(llama), None, "cuda"), "lora3")
    assert {model.adapter_for([token]) for token in range(9)} == {0, 1, 2}
    assert engine_arguments(model, {})["max_loras"] == 3


def test_both_peers_get_an_8_bit_cache():
    plain = find_model("llama-8b-fp8", None, "cuda")
    model = with_feature(plain, "kv-fp8")
    assert 1.9 < plain.token_bytes / model.token_bytes < 2
    plan = plan_for(model, ["ttft-1900"], 1, None)
    assert (
        plan.cases == ["ttft-1900"] and workloads.trtgen_settings(plan)["kv_cache_dtype"] == "fp8"
    )
    arguments = engine_arguments(model, workloads.vllm_settings(plan))
    assert (arguments["kv_cache_dtype"], arguments["dtype"]) == ("fp8", "bfloat16")


def test_images_are_timed_alone_and_beside_streams(run, tmp_path):
    model = with_images(find_model("qwen3.5-4b", None, "cuda"))
    assert not engine_arguments(model, {})["language_model_only"]

    text = {"model_type": "qwen3_5_text", "vocab_size": 300, **HYBRID}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = model.config | {"text_config": text, "vision_config": vision}
    write_random_checkpoint(with_encoder(config, vocabulary_size=300), tmp_path / "qwen")
    rows = run("workloads", f"{tmp_path / 'qwen'}+images:images", "--seconds 0.25")
    rows = {row["case"]: row for row in rows if "case" in row}
    assert rows["image"]["TTFT p50"] > 0 and rows["those images"]["requests"] == 2


def test_vllm_gets_the_same_head_and_number_of_drafts():
    def speculative_config(name, head):
        plan = plan_for(with_head(find_model(name, None, "cuda"), head), ["drafts"], 1, None)
        arguments = engine_arguments(plan.model, workloads.vllm_settings(plan))
        assert arguments["max_num_seqs"] == 8
        return arguments["speculative_config"]

    dflash = speculative_config("llama-8b", "dflash")
    assert dflash["model"].endswith("llama-8b+dflash") and dflash["num_speculative_tokens"] == 15
    assert speculative_config("qwen3.5-4b", "mtp") == {"method": "mtp", "num_speculative_tokens": 3}


def test_accepted_drafts_do_not_count_as_steps():
    counts = DraftCounts(num_verified=130, num_accepted=65)
    per_step = counts.per_step(DraftCounts(num_verified=10, num_accepted=5), num_tokens=100)
    assert per_step == {"tokens/step": 2.5, "drafts/step": 3}


def test_idle_time_begins_when_the_longest_kernel_of_a_step_ends():
    kernels = []
    for start in range(0, 2000, 100):
        kernels += [
            Kernel(start, 2, "prepare"),
            Kernel(start + 2, 95, "a"),
            Kernel(start + 9, 5, "b"),
        ]
    row = summarize_idle_time(kernels)
    assert (row["idle p50 (us)"], row["profiled step"], row["kernels"][0][0]) == (3, 0.1, "a")
    assert "error" in summarize_idle_time([])


def test_workers_load_together_if_they_fit_and_are_stopped_in_the_turns_of_others():
    def start(seconds):
        workers[seconds] = Worker("subprocess:call", ["sleep", str(seconds)])
        return workers[seconds]

    workers, turns = {}, take_turns({600: 1, 0.5: 1, 0: 1}, 2, start, load_timeout=3)
    assert next(turns)[0] == 0.5 and 0 not in workers
    slow = psutil.Process(workers[600].process.pid)
    time.sleep(0.2)
    assert {p.status() for p in (slow, *slow.children())} == {psutil.STATUS_STOPPED}
    assert [(job, worker.has_answered()) for job, worker, _ in turns] == [(0, True), (600, False)]
    assert not slow.is_running()


def test_what_runs_beside_vllm_needs_no_trtgen():
    script = "import sys, harness.peer_process, harness.scenarios, peers.async_vllm"
    script += "; sys.modules['trtgen']"
    child = Python().start("-c", script, stderr=subprocess.PIPE)
    assert b"KeyError: 'trtgen'" in child.communicate()[1]
