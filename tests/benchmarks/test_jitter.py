import os

from trtgen import host

import jitter
from harness.gpu_monitor import summarize_samples


def test_jitter_runs_every_condition_and_all_peers_agree(run, bigcode, tmp_path):
    small = "--gaps 20 --seconds 0.1 --prompt-tokens 580 --new-tokens 12 --quota 0.5"
    sustained = f"--sustained-model {bigcode} --sustained-seconds 0.1"
    peers = "--peers trtgen by-hand trtgen-on-export transformers"
    conditions = " ".join(["--conditions", *jitter.TASKS, *jitter.REPORTED, "sustained"])
    rows = run("jitter", bigcode, f"{small} {sustained} {peers} {conditions}")
    assert len(rows) == 4 * 5 + 7 + 2 * 2 + 1 and rows[-1]["condition"] == "sustained"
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


def test_the_clock_and_power_come_from_whole_lines_of_numbers():
    row = summarize_samples("1980, 300.5\n1290, 700.0\n[N/A], [N/A]\n1500, 499.5\n19")
    assert (row["MHz min"], row["MHz p50"], row["MHz max"]) == (1290, 1500, 1980)
    assert (row["watts mean"], row["watts max"]) == (500, 700)
    assert summarize_samples("") == {}
