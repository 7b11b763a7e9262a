"""One page of figures, each beside its target. It runs the benchmarks, or reads saved rows."""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from harness import Row
from harness.checkpoints import TWIN, WORK
from harness.report import Table, grid

MAIN = "gpt2", "llama-1b", "llama-8b"
NEW = "qwen3.5-4b", "qwen3-30b-a3b", "gpt-oss-20b"
# Each of the first runs beside a Llama of its size. The others are set against their floor.
TWINNED = """olmo2-7b olmo3-7b smollm3-3b granite-2b phi-2 gptj-6b codegen-2b ministral3-8b
    gemma4-e4b"""
OTHERS = """mistral-7b qwen2.5-7b qwen3-4b gemma2-2b gemma3-4b phi3-mini pythia-2.8b opt-2.7b
    starcoder2-3b santacoder"""
FAMILIES = [f"{twin}{name}-6-layers" for name in TWINNED.split() for twin in ("", TWIN)]
FAMILIES += [f"{name}-6-layers" for name in OTHERS.split()]
FAMILIES += ["mixtral-8x7b-2-layers", "qwen3.5-35b-a3b-4-layers"]
PACKED = "lone,steps,ttft-128,ttft-512,ttft-2000"
PARTS = {
    "vllm": f"""workloads.py --side-by-side --discard --seeds 1 --models
        llama-8b:usual,sweep,verify,http llama-1b:all gpt2:usual,mixed-short,sweep,http
        qwen3.5-4b:lone,mixed qwen3-30b-a3b-8-layers:lone,mixed gpt-oss-20b-8-layers:lone,mixed
        llama-8b-fp8:{PACKED} llama-8b-int4:{PACKED}""",
    "families": """workloads.py --side-by-side --discard --peers trtgen --cases lone ttft-128
        --trtgen-settings {"max_context":384,"max_batch":1} --models """
    + " ".join(FAMILIES),
    "starts": "start.py",
}

# By how a case's name begins: the figure that counts.
METRICS = {"lone": "ITL p50", "step": "step", "mixed": "tokens/s", "ttft": "TTFT p50"}
METRICS |= {"arrivals": "ITL p99", "those": "served", "chats": "tokens/s", "http-": "ITL p50"}
METRICS |= {"http": "rate", "first": "seconds", "later": "seconds"}
HIGHER = "tokens/s", "rate", "served"
# Our figure over vLLM's, for the MAIN models.
TARGETS = {"lone": (0.2, 0.7, 0.9), "arrivals": (0.33, 0.33, 0.5), "those arrivals": (1, 1, 1)}
TARGETS |= dict.fromkeys(["mixed", "mixed-short", "mixed-long"], (3.0, 1.5, 0.9))
TARGETS |= {f"ttft-{n}": (0.3, 0.9, 1.1) for n in (128, 512, 1000, 2000)}
TARGETS |= {f"ttft-{n}": (None, 1.25, 1.25) for n in (8000, 30000)}
TARGETS |= dict.fromkeys(["first start", "later start"], (0.4, 0.5, 0.7))
# The lone stream's gap over vLLM's, and the speed-ups over FP16.
QUANTIZED = {
    "int4": (0.7, {"step-1": 1.8, "step-8": 1.6, "step-32": 1.2}),
    "fp8": (0.85, {"step-1": 1.55, "step-8": 1.3, "step-32": 1.15}),
}
COLOURS = {"trtgen": "#0072B2", "vllm": "#D55E00"}


class Figures:
    """Those of one device. A later row replaces an earlier one, and seeds give their median."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows: dict[tuple[str, str, str], dict[int, Row]] = defaultdict(dict)
        for row in (row for row in rows if row.get("peer") in COLOURS):
            case = f"{row['start']} start" if "start" in row else row.get("case", "load")
            self.rows[row["model"], case, row["peer"]][row.get("seed")] = row
        self.cases = [(model, case) for model, case, peer in self.rows if peer == "trtgen"]
        self.cases.sort(key=lambda each: (MAIN.index(each[0]) if each[0] in MAIN else 3, each[0]))

    def get(self, model: str, case: str, metric: str, peer: str = "trtgen") -> float | None:
        rows = self.rows.get((model, case, peer), {}).values()
        return median(found) if (found := [row[metric] for row in rows if metric in row]) else None

    def comparisons(self) -> Iterator[tuple[str, Row]]:
        """Each with the title of its table."""
        for model, case in self.cases:
            for title, metric, other, target, *more in self._compare(model, case):
                if (ours := self.get(model, case, metric)) is None:
                    continue
                faster = title.startswith("Speed-up")
                ratio = (other / ours if faster else ours / other) if other else None
                row = {"model": model, "case": case, "figure": metric, "trtgen": ours}
                row |= {"against": other, "ratio": ratio}
                if target:
                    least = faster or metric in HIGHER
                    met = ratio is not None and (ratio >= target if least else ratio <= target)
                    row["target"] = f"{'at least' if least else 'at most'} {target}"
                    row["met"] = None if ratio is None else "yes" if met else "**no**"
                yield title, row | dict(more)

    def _compare(self, model: str, case: str) -> Iterator[tuple]:
        metric = next((m for start, m in METRICS.items() if case.startswith(start)), None)
        plain, _, width = model.rpartition("-")
        new, (lone, speed_ups) = model.startswith(NEW), QUANTIZED.get(width, (None, None))
        twin, theirs = self.get(TWIN + model, case, metric), self.get(model, case, metric, "vllm")
        if twin:
            yield "Against a Llama of the same size", metric, twin, 1.1
        elif metric and not model.startswith(TWIN):
            target = {"lone": 0.8, "mixed": 0.8} if new else {"lone": lone}
            target = dict(zip(MAIN, TARGETS.get(case, ()), strict=False)).get(
                model, target.get(case)
            )
            yield "Against vLLM", metric, theirs, target
        if speed_ups and metric in ("step", "TTFT p50"):
            slow = self.get(plain, case, metric, "vllm")
            gain = "vLLM's", slow and theirs and slow / theirs
            target = speed_ups.get(case, 0.85)
            yield "Speed-up over FP16", metric, self.get(plain, case, metric), target, gain
        if case == "lone" and not (twin or model.startswith(TWIN)):
            floor, target = self.get(model, "load", "floor (ms)"), 2 if new and not theirs else None
            yield "A lone stream against the floor", metric, floor, target
            yield "Its p99 against its p50", "ITL p99", self.get(model, case, metric), new and 1.05
        if case.startswith("verify"):
            target = model == "llama-8b" and case.startswith("verify-1x") and 1.3
            yield "Speculation against plain steps", "step", self.get(model, case, "plain"), target
        if case.endswith(" with ngram"):
            without = self.get(model, case.split()[0], "tokens/s")
            yield "Speculation against plain steps", "tokens/s", without, 0.97

    def markdown(self, picture: Path) -> Iterator[str]:
        tables = defaultdict(list)
        for title, row in self.comparisons():
            tables[title].append(row)
        latest = [row for seeds in self.rows.values() for row in seeds.values()]
        tables["Loads"] = [row for row in latest if "load (s)" in row or "host MiB" in row]
        for title, rows in tables.items():
            yield from ("", f"### {title}", "", *grid(Table(title, ("model",)), rows), "")
        for row in (row for row in latest if "error" in row):
            yield f"- {row['model']}, {row.get('case', 'load')}, {row['peer']}: {row['error']}"
        if models := list(dict.fromkeys(m for m, case in self.cases if case.startswith("sweep"))):
            self._plot(models).savefig(picture, dpi=130)
            yield from ("", f"![Throughput against the p99 gap]({picture.name})")

    def _plot(self, models: list[str]) -> Figure:
        figure = Figure(figsize=(3.8 * len(models), 3.4), layout="constrained")
        for model, axes in zip(
            models, figure.subplots(1, len(models), squeeze=False)[0], strict=True
        ):
            cases = [case for m, case in self.cases if m == model and case.startswith("sweep-")]
            for peer, colour in COLOURS.items():
                x, y = (
                    [self.get(model, c, m, peer) for c in cases] for m in ("tokens/s", "ITL p99")
                )
                if None not in x:
                    axes.plot(x, y, "o-", color=colour, label=peer.replace("llm", "LLM"))
                    for case, *point in zip(cases, x, y, strict=True):
                        axes.annotate(case[6:], point, (0, 5), textcoords="offset points", size=8)
            axes.set(title=model, xlabel="tokens/s, with so many clients", ylabel="p99 gap (ms)")
            axes.set(xlim=0, ylim=0)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False)
        return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to each part.")
    parser.add_argument("--rows", nargs="+", type=Path, help="saved .jsonl files, oldest first")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=WORK / "results")
    given, flags = parser.parse_known_args()
    given.out.mkdir(parents=True, exist_ok=True)
    before = set(given.out.glob("*.jsonl"))
    for script, *own in (PARTS[part].split() for part in given.parts if not given.rows):
        command = [sys.executable, Path(__file__).with_name(script), *own, "--out", given.out]
        subprocess.run([*command, *flags], stdout=subprocess.DEVNULL)
    by_device, lines = defaultdict(list), ["# Figures", "", "Times are in ms, and starts in s."]
    for path in given.rows or sorted(set(given.out.glob("*.jsonl")) - before):
        machine, *rows = map(json.loads, path.read_text().splitlines())
        by_device[", ".join(f"{name} {value}" for name, value in machine.items())] += rows
    for index, (machine, rows) in enumerate(by_device.items(), 1):
        lines += ["", f"## On {machine}", *Figures(rows).markdown(given.out / f"sweep-{index}.png")]
    (given.out / "page.md").write_text(page := "\n".join(lines).replace("\n\n\n", "\n\n") + "\n")
    print(page)


if __name__ == "__main__":
    main()
