"""The picture of the case "sweep": throughput against the p99 gap, as clients are added."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.figures import Figures

LINES = {"trtgen": ("trtgen", "#0072B2"), "vllm": ("vLLM", "#D55E00")}


def plot_sweeps(figures: Figures, models: list[str], path: Path) -> None:
    figure = Figure(figsize=(3.8 * len(models), 3.4), layout="constrained")
    (row_of_axes,) = figure.subplots(1, len(models), squeeze=False)
    for model, axes in zip(models, row_of_axes, strict=True):
        _plot_model(figures, model, axes)
    figure.savefig(path, dpi=130)


def _plot_model(figures: Figures, model: str, axes: Axes) -> None:
    cases = [case for name, case in figures.cases if name == model and case.startswith("sweep-")]
    for peer, (label, colour) in LINES.items():
        rates = [figures.get(model, case, "tokens/s", peer) for case in cases]
        gaps = [figures.get(model, case, "ITL p99", peer) for case in cases]
        if None in rates:
            continue
        axes.plot(rates, gaps, "o-", color=colour, label=label)
        for case, rate, gap in zip(cases, rates, gaps, strict=True):
            num_clients = case.removeprefix("sweep-")
            axes.annotate(num_clients, (rate, gap), (0, 5), textcoords="offset points", size=8)
    axes.set(title=model, xlabel="tokens/s, with so many clients", ylabel="p99 gap (ms)")
    axes.set(xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
