"""The jitter benchmark's results as a picture."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness import Row

LINES = {
    "by-hand": ("hand-written TensorRT loop", "#D55E00"),
    "transformers": ("transformers", "#999999"),
    "transformers-static": ("transformers, static cache", "#E6B422"),
    "trtgen-on-export": ("trtgen on that loop's engine", "#56B4E9"),
    "trtgen": ("trtgen", "#0072B2"),
}
MAX_SECONDS_SHOWN = 2


def plot(measured: list[Row], device: str, path: Path) -> None:
    """Draw each model's gaps over time, and beside that their percentiles."""
    models = list(dict.fromkeys(row["model"] for row in measured))
    figure = Figure(figsize=(11, 0.6 + 2.9 * len(models)), layout="constrained")
    grid = figure.subplots(len(models), 2, squeeze=False, sharey="row", width_ratios=[2, 1])
    for model, (timeline, tail) in zip(models, grid, strict=True):
        _plot_model([row for row in measured if row["model"] == model], timeline, tail)
    handles, labels = grid[0, 0].get_legend_handles_labels()
    legend = figure.legend(handles, labels, loc="outside upper center", ncols=5, frameon=False)
    for line in legend.get_lines():
        line.set_linewidth(3)
    figure.supxlabel(device, x=0.99, ha="right", fontsize=9, color="#666666")
    figure.savefig(path, dpi=130)


def _plot_model(rows: list[Row], timeline: Axes, tail: Axes) -> None:
    """Show the condition "quota" if it was measured, and otherwise the first one."""
    shown = next((row for row in rows if row["condition"] == "quota"), rows[0])
    condition = shown["condition"]
    gaps_by_peer = {row["peer"]: row["gaps"] for row in rows if row["condition"] == condition}
    for peer, (label, colour) in LINES.items():
        if gaps := gaps_by_peer.get(peer):
            seconds = np.cumsum(gaps) / 1e3
            timeline.plot(seconds, gaps, ".-", ms=2, lw=0.6, color=colour, label=label)
            one_in = len(gaps) / np.arange(len(gaps), 0, -1)  # For example, the p99 is one in 100.
            tail.plot(one_in, np.sort(gaps), lw=2, color=colour)

    setting = f"CPU quota of {shown['quota']:g} cores" if shown["quota"] else condition
    shortest_run = min(sum(gaps) / 1e3 for gaps in gaps_by_peer.values())
    timeline.set_title(f"{shown['model']}, {shown['dtype']}, {setting}", loc="left")
    timeline.set(xlabel="seconds", ylabel="inter-token latency (ms)", yscale="log")
    timeline.set_xlim(0, min(MAX_SECONDS_SHOWN, shortest_run))
    timeline.yaxis.set_major_formatter("{x:g}")
    tail.set_title("the tail", loc="left")
    tail.set(xscale="log", xlabel="percentile")
    tail.set_xticks([2, 10, 100, 1000, 10000], ["50", "90", "99", "99.9", "99.99"])
    for axes in (timeline, tail):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
