"""The jitter benchmark's results as tables and as a picture."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tables import Row, heading, table

COLUMNS = {
    "gaps": ("gaps", "d"),
    "p50": ("p50_ms", ".3f"),
    "p99": ("p99_ms", ".3f"),
    "p99.9": ("p999_ms", ".3f"),
    "max": ("max_ms", ".2f"),
    "spikes": ("spikes", "d"),
    "GPU p50": ("gpu_p50_ms", ".3f"),
    "GPU p99": ("gpu_p99_ms", ".3f"),
    "first token": ("first_token_ms", ".1f"),
    "cores": ("cores", ".2f"),
    "quota": ("quota_cores", "g"),
    "throttled": ("throttled_periods", "d"),
}
COSTS = {
    "build, all at once (s)": ("build_s", ".0f"),
    "peak host (MiB)": ("host_mib", ".0f"),
    "peak GPU (MiB)": ("gpu_mib", ".0f"),
    "first tokens same as trtgen": ("same_tokens", "d"),
}
LINES = {
    "by-hand": ("hand-written TensorRT loop", "#D55E00"),
    "transformers": ("transformers", "#999999"),
    "transformers-static": ("transformers, static cache", "#E6B422"),
    "trtgen-on-export": ("trtgen on that loop's engine", "#56B4E9"),
    "trtgen": ("trtgen", "#0072B2"),
}


def summarize(gaps: list[float], steps: list[float]) -> Row:
    """Over the pooled raw gaps of all requests."""
    p50, p99, p999, worst = np.percentile(gaps, [50, 99, 99.9, 100]).tolist()
    summary = {"gaps": len(gaps), "p50_ms": p50, "p99_ms": p99, "p999_ms": p999, "max_ms": worst}
    summary["spikes"] = sum(gap > 2 * p50 for gap in gaps)
    if steps:
        summary["gpu_p50_ms"], summary["gpu_p99_ms"] = np.percentile(steps, [50, 99]).tolist()
    return summary


def window_boundaries(gaps: list[float], prompt_tokens: int, windows: list[int]) -> list[Row]:
    """For one whole generation: the first gap in each new window, and that window's median."""
    spans = pairwise(window - prompt_tokens for window in windows)
    return [
        {"position": a + prompt_tokens, "gap_ms": gaps[a], "p50_ms": float(np.median(gaps[a:b]))}
        for a, b in spans
        if 0 <= a < len(gaps)
    ]


def tables(results: Row) -> str:
    lines = [heading(results["machine"])]
    for model in results["models"]:
        rows = [row for row in results["rows"] if row["model"] == model]
        measured = [row for row in rows if "error" not in row]
        lines += ["", f"{model} in {rows[0]['dtype']}, times in ms:", ""]
        lines += table(("condition", "contestant"), COLUMNS, measured)
        lines += ["", *table(("contestant",), COSTS, _with_peaks(measured)), ""]
        for row in rows:
            if "error" in row:
                lines.append(f"- {row['contestant']}, {row['condition']}: {row['error']}")
            for edge in row.get("boundaries", []):
                lines.append(
                    f"- The window grows at position {edge['position']}: that gap is "
                    f"{edge['gap_ms']:.3f} ms, and the new window's p50 is {edge['p50_ms']:.3f} ms."
                )
    return "\n".join(lines)


def _with_peaks(rows: list[Row]) -> Iterable[Row]:
    """Each contestant's last row, which holds the peaks of its whole process."""
    return {row["contestant"]: row for row in rows}.values()


def plot(results: Row, path: Path) -> None:
    """For each model: gaps over time and their tail, under the quota if it could be set."""
    figure = Figure(figsize=(11, 0.6 + 2.9 * len(results["models"])), layout="constrained")
    grid = figure.subplots(
        len(results["models"]), 2, squeeze=False, sharey="row", width_ratios=[2, 1]
    )
    for model, (timeline, tail) in zip(results["models"], grid, strict=True):
        rows = [row for row in results["rows"] if row["model"] == model and "error" not in row]
        if not rows:
            continue
        lead = next((row for row in rows if row["condition"] == "quota"), rows[0])
        condition, quota = lead["condition"], lead["quota_cores"]
        shown = {row["contestant"]: row["gaps_ms"] for row in rows if row["condition"] == condition}
        for name, (label, colour) in LINES.items():
            if gaps := shown.get(name):
                timeline.plot(
                    np.cumsum(gaps) / 1e3, gaps, ".-", ms=2, lw=0.6, color=colour, label=label
                )
                rarity = len(gaps) / np.arange(len(gaps), 0, -1)
                tail.plot(rarity, np.sort(gaps), lw=2, color=colour)
        setting = f"CPU quota of {quota:g} cores" if quota else condition
        timeline.set_title(f"{model}, {rows[0]['dtype']}, {setting}", loc="left")
        timeline.set(xlabel="seconds", ylabel="gap between tokens (ms)", yscale="log")
        timeline.set_xlim(0, min(2, *(sum(gaps) / 1e3 for gaps in shown.values())))
        timeline.yaxis.set_major_formatter("{x:g}")
        tail.set(xscale="log", xlabel="percentile")
        tail.set_xticks([2, 10, 100, 1000, 10000], ["50", "90", "99", "99.9", "99.99"])
        tail.set_title("the tail", loc="left")
        for axes in (timeline, tail):
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.3)
    handles, labels = grid[0, 0].get_legend_handles_labels()
    legend = figure.legend(handles, labels, loc="outside upper center", ncols=5, frameon=False)
    for line in legend.get_lines():
        line.set_linewidth(3)
    figure.supxlabel(results["machine"]["device"], x=0.99, ha="right", fontsize=9, color="#666666")
    figure.savefig(path, dpi=130)
