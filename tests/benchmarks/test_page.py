import json
import sys
from argparse import Namespace

import page
from harness.figures import Figures
from harness.report import Report, Table
from harness.targets import compare_all


def row(model, case, figures, peer="trtgen"):
    return {"model": model, "case": case, "peer": peer} | figures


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
        ("llama-8b-int4", "lone", "trtgen", {"ITL p50": 2.0}),
        ("llama-8b-nvfp4", "lone", "trtgen", {"ITL p50": 2.2}),
    )
    later = save("later", "H100", ("llama-8b", "mixed", "trtgen", {"tokens/s": 950.0}))
    other = save("other", "H200", ("llama-8b", "mixed", "vllm", {"tokens/s": 2000.0}))
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path), "--rows", first, later, other])
    page.main()
    text = " ".join(capsys.readouterr().out.split())
    assert "| 950 | 1,000 | 0.950 | at least 0.9 | yes |" in text
    assert "| 4.00 | 6.00 | 1.50 | at least 1.6 | **no** |" in text
    assert "| 2.20 | 2.00 | 1.10 | at most 1.15 | yes |" in text
    assert (tmp_path / "sweep-1.png").read_bytes().startswith(b"\x89PNG")


def test_each_target_of_speculation_is_judged():
    rows = [
        row("llama-1b+dflash", "draft-8", {"step": 2.2}),
        row("llama-1b+dflash", "draft-8", {"step": 4.0}, peer="vllm"),
        row("llama-1b+dflash", "lone", {"ITL p50": 1.0, "ITL p99": 1.06}),
        row("llama-1b+dflash", "thread", {"request": 105.0, "quiet request": 100.0}),
        row("llama-1b+dflash", "idle", {"idle p50 (us)": 12.0}),
        row("llama-1b+dflash-adaptive", "throughput-64", {"tokens/s": 96.0}),
        row("llama-1b", "throughput-64", {"tokens/s": 100.0}),
    ]
    judged = {row["case"]: row["met"] for _, row in compare_all(Figures(rows)) if "met" in row}
    assert {case for case, met in judged.items() if met == "yes"} == {"draft-8", "thread"}
    assert len(judged) == 5


def test_the_targets_of_memory_images_live_weights_and_the_baseline_are_judged():
    rows = [
        row("llama-8b-fp8+kv-fp8", "mixed", {"tokens/s": 110.0}),
        row("llama-8b-fp8+kv-fp8", "mixed", {"tokens/s": 100.0}, peer="vllm"),
        row("llama-8b-fp8+kv-fp8", "capacity", {"tokens/GiB": 195.0}),
        row("llama-8b-fp8", "capacity", {"tokens/GiB": 100.0}),
        row("llama-8b-int4", "lone", {"ITL p50": 2.0, "ITL p99": 2.0}),
        row("llama-8b-int4", "lone", {"ITL p50": 2.4, "ITL p99": 2.4}, peer="baseline"),
        row("gpt2", "http-streams", {"tokens/s": 98.0}),
        row("gpt2", "http-streams", {"tokens/s": 100.0}, peer="baseline"),
        row("gpt-oss-20b", "small card", {"tokens reached": 16000}),
        row("gpt-oss-20b", "build", {"checkpoint GiB": 10.0, "host GiB": 16.9}),
        row("llama-1b", "round 1", {"update": 0.3}),
        row("qwen3.5-4b", "first start", {"seconds": 50.0}),
        row("qwen3.5-4b+images", "first start", {"seconds": 69.0}),
    ]
    compared = (row for _, row in compare_all(Figures(rows)) if "met" in row)
    assert {(row["case"], row["figure"]): row["met"] == "yes" for row in compared} == {
        ("mixed", "tokens/s"): False,
        ("capacity", "tokens/GiB"): True,
        ("lone", "ITL p50"): False,
        ("lone", "ITL p99"): True,
        ("http-streams", "tokens/s"): True,
        ("small card", "tokens reached"): False,
        ("build", "host GiB"): True,
        ("round 1", "update"): False,
        ("first start", "seconds"): True,
    }


def test_a_part_gets_only_the_peers_that_its_script_takes():
    arguments = Namespace(vllm="python", baseline="old", out="figures")
    assert {"--vllm", "--baseline"} <= set(page.part_command("baseline", arguments))
    assert "--baseline" not in page.part_command("8-bit", arguments)
    assert "--vllm" not in page.part_command("small-card", arguments)


def test_a_table_compares_each_peer_with_trtgen(tmp_path):
    report, table = Report(tmp_path / "out", {}), Table("Steps", ("case", "peer"), ("step",))
    for case, peer, step in ("a", "other", 4.0), ("b", "trtgen", 3.0), ("a", "trtgen", 1.0):
        report.add(table, {"case": case, "peer": peer, "step": step})
    assert "| a    | other  | 4.00 (0.25x) |\n| a    | trtgen | 1.00 " in report.markdown()
