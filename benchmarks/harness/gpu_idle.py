"""How long the GPU idles between steps, from the device's own timestamps of each kernel."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness import Row

FIRST_KERNEL = "prepare"  # Every step begins with this kernel.
NUM_WARM_UP_STEPS = 8  # The profiler slows the first launches of each graph.


class Kernel(NamedTuple):
    start: float  # Both times are in microseconds.
    duration: float
    name: str


def trace_kernels(run: Callable[[], object]) -> list[Kernel]:
    """Return every kernel that ran during the call. PyTorch's profiler gets them from CUPTI."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    return [Kernel(e["ts"], e["dur"], e["name"]) for e in events if e.get("cat") == "kernel"]


def summarize_idle_time(kernels: list[Kernel]) -> Row:
    """Measure from the end of each step's last kernel to the start of the next step's first.

    The row also lists each kernel's microseconds in an average step, the largest first.
    """
    kernels = sorted(kernels)
    first_kernels = [index for index, kernel in enumerate(kernels) if kernel.name == FIRST_KERNEL]
    first_kernels = first_kernels[NUM_WARM_UP_STEPS:]
    if len(first_kernels) < 2:
        return {"error": f"The profiler saw too few steps, in {len(kernels)} kernels."}

    busy_until = np.maximum.accumulate([kernel.start + kernel.duration for kernel in kernels])
    idle_times = [max(kernels[index].start - busy_until[index - 1], 0) for index in first_kernels]
    step_times = np.diff([kernels[index].start for index in first_kernels])
    durations: Counter[str] = Counter()
    for kernel in kernels[first_kernels[0] : first_kernels[-1]]:
        durations[kernel.name] += kernel.duration / len(step_times)
    return {
        "idle p50 (us)": float(np.median(idle_times)),
        "idle max (us)": float(max(idle_times)),
        "profiled step": float(np.median(step_times)) / 1e3,
        "kernels": durations.most_common(),
    }
