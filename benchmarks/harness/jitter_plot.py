"""The jitter benchmark's results as a picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from harness import Row

LINES = {
    "by-hand": ("hand-written TensorRT loop", "#D55E00"),
    "transformers": ("transformers", "#999999"),
    "transformers-static": ("transformers, static cache", "#E6B422"),
    "trtgen-on-export": ("trtgen on that loop's engine", "#56B4E9"),
    "trtgen": ("trtgen", "#0072B2"),
}


def plot(measured: list[Row], device: str, path: Path) -> None:
    """For each model: the ITL over time and its tail, under the quota if it could be set."""
    models = list(dict.fromkeys(row["model"] for row in measured))
    figure = Figure(figsize=(11, 0.6 + 2.9 * len(models)), layout="constrained")
    grid = figure.subplots(len(models), 2, squeeze=False, sharey="row", width_ratios=[2, 1])
    for model, (timeline, tail) in zip(models, grid, strict=True):
        rows = [row for row in measured if row["model"] == model]
        lead = next((row for row in rows if row["condition"] == "quota"), rows[0])
        condition, quota = lead["condition"], lead["quota"]
        shown = {row["peer"]: row["gaps"] for row in rows if row["condition"] == condition}
        for name, (label, colour) in LINES.items():
            if gaps := shown.get(name):
                timeline.plot(
                    np.cumsum(gaps) / 1e3, gaps, ".-", ms=2, lw=0.6, color=colour, label=label
                )
                rarity = len(gaps) / np.arange(len(gaps), 0, -1)
                tail.plot(rarity, np.sort(gaps), lw=2, color=colour)
        setting = f"CPU quota of {quota:g} cores" if quota else condition
        timeline.set_title(f"{model}, {rows[0]['dtype']}, {setting}", loc="left")
        timeline.set(xlabel="seconds", ylabel="inter-token latency (ms)", yscale="log")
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
    figure.supxlabel(device, x=0.99, ha="right", fontsize=9, color="#666666")
    figure.savefig(path, dpi=130)
