"""One page of figures, each beside its target. It runs the benchmarks, or reads saved rows."""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from harness import Row
from harness.checkpoints import WORK
from harness.figures import Figures, case_of
from harness.report import Table, markdown_table
from harness.shapes import LLAMA_LIKE
from harness.sweep_plot import plot_sweeps
from harness.targets import compare_all

# Each of these families runs beside a Llama of its size.
BESIDE_A_LLAMA = """olmo2-7b olmo3-7b smollm3-3b granite-2b phi-2 gptj-6b codegen-2b ministral3-8b
    gemma4-e4b"""
# These are compared with their floor.
BESIDE_THE_FLOOR = """mistral-7b qwen2.5-7b qwen3-4b gemma2-2b gemma3-4b phi3-mini pythia-2.8b
    opt-2.7b starcoder2-3b santacoder"""
FAMILIES = [
    *(f"{prefix}{name}-6-layers" for name in BESIDE_A_LLAMA.split() for prefix in ("", LLAMA_LIKE)),
    *(f"{name}-6-layers" for name in BESIDE_THE_FLOOR.split()),
    "mixtral-8x7b-2-layers",
    "qwen3.5-35b-a3b-4-layers",
]
QUANTIZED_CASES = "lone,steps,ttft-128,ttft-512,ttft-2000"
# Each part of the page is one command.
PARTS = {
    "vllm": f"""workloads.py --side-by-side --discard --seeds 1 --models
        llama-8b:usual,sustained,sweep,http llama-1b:all gpt2:usual,mixed-short,sweep,http
        qwen3.5-4b:lone,mixed qwen3-30b-a3b-8-layers:lone,mixed gpt-oss-20b-8-layers:lone,mixed
        llama-8b-fp8:{QUANTIZED_CASES} llama-8b-int4:{QUANTIZED_CASES}""",
    "speculation": """workloads.py --side-by-side --discard --cases drafts idle idle-8 --models
        llama-1b+dflash:speculation llama-1b+eagle3:speculation
        llama-1b:throughput llama-1b+dflash-adaptive:throughput
        llama-8b-int4+dflash llama-8b-fp8+dflash llama-8b+dflash:speculation llama-8b+eagle3
        qwen3.5-4b+mtp""",
    "8-bit": """workloads.py --side-by-side --discard --models
        llama-8b-fp8+kv-fp8:lone,mixed,ttft-1900,ttft-30000,capacity llama-8b-fp8:capacity""",
    "baseline": """workloads.py --side-by-side --discard --peers trtgen --seeds 0 1 2
        --cases lone mixed http-streams --models gpt2 llama-1b llama-8b llama-8b-int4:lone""",
    "nvfp4": f"""workloads.py --side-by-side --discard --peers trtgen --models
        llama-8b-int4:{QUANTIZED_CASES} llama-8b-nvfp4:{QUANTIZED_CASES}""",
    "adapters": """workloads.py --side-by-side --discard --models
        llama-8b:lone llama-8b+lora1:lone llama-1b:mixed llama-1b+lora16:mixed""",
    "images": """workloads.py --side-by-side --discard --models
        qwen3.5-4b:lone,mixed qwen3.5-4b+images:images,lone,mixed""",
    "families": """workloads.py --side-by-side --discard --peers trtgen --cases lone ttft-128
        --trtgen-settings {"max_context":384,"max_batch":1} --models """
    + " ".join(FAMILIES),
    "starts": "start.py",
    "image-starts": "start.py --peers trtgen --later 0 --models qwen3.5-4b qwen3.5-4b+images",
    "small-card": "small_card.py --warm",
    "live-weights": "live_weights.py",
}
COMPARE_WITH_VLLM = ("workloads.py", "start.py")


def part_command(part: str, arguments: argparse.Namespace) -> list[str]:
    """Return a part's command, with the peers that it compares with."""
    script, *flags = PARTS[part].split()
    if arguments.vllm and script in COMPARE_WITH_VLLM:
        flags += ["--vllm", arguments.vllm]
    if arguments.baseline and part == "baseline":
        flags += ["--baseline", arguments.baseline]
    path = Path(__file__).with_name(script)
    return [sys.executable, str(path), *flags, "--out", str(arguments.out)]


def run_parts(arguments: argparse.Namespace, flags: list[str]) -> list[Path]:
    """Run the benchmarks, and return the files of their rows."""
    out = arguments.out
    before = set(out.glob("*.jsonl"))
    for part in arguments.parts:
        subprocess.run([*part_command(part, arguments), *flags], stdout=subprocess.DEVNULL)
    return sorted(set(out.glob("*.jsonl")) - before)


def rows_by_machine(paths: list[Path]) -> dict[str, list[Row]]:
    by_machine = defaultdict(list)
    for path in paths:
        machine, *rows = map(json.loads, path.read_text().splitlines())
        by_machine[", ".join(f"{name} {value}" for name, value in machine.items())] += rows
    return by_machine


def section(figures: Figures, picture: Path) -> Iterator[str]:
    """Yield the lines of Markdown for one machine, and save the picture that they show."""
    tables = defaultdict(list)
    for title, row in compare_all(figures):
        tables[title].append(row)
    tables["Loads"] = [row for row in figures.rows if "load (s)" in row or "host MiB" in row]
    for title, rows in tables.items():
        yield from ("", f"### {title}", "")
        yield from markdown_table(Table(title, keys=("model",)), rows)
    if failed := [row for row in figures.rows if "error" in row]:
        yield ""
        for row in failed:
            yield f"- {row['model']}, {case_of(row)}, {row['peer']}: {row['error']}"
    if swept := [model for model, case in figures.cases if case.startswith("sweep")]:
        plot_sweeps(figures, list(dict.fromkeys(swept)), picture)
        yield from ("", f"![Throughput against the p99 gap]({picture.name})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to each part.")
    parser.add_argument("--rows", nargs="+", type=Path, help="saved .jsonl files, oldest first")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM")
    parser.add_argument("--baseline", metavar="CHECKOUT", help="an earlier trtgen, for that part")
    parser.add_argument("--out", type=Path, default=WORK / "results")
    arguments, flags = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    paths = arguments.rows or run_parts(arguments, flags)

    lines = ["# Figures", "", "Times are in ms, and starts in s."]
    for index, (machine, rows) in enumerate(rows_by_machine(paths).items(), start=1):
        lines += ["", f"## On {machine}"]
        lines += section(Figures(rows), picture=arguments.out / f"sweep-{index}.png")
    page = "\n".join(lines) + "\n"
    (arguments.out / "page.md").write_text(page)
    print(page)


if __name__ == "__main__":
    main()
