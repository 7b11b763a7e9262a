"""Reading the GPU's SM clock and power draw during a run. No setting of the device is changed."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from harness import Row

SAMPLE_MILLISECONDS = 100


@contextmanager
def monitoring_gpu(device: str) -> Iterator[Row]:
    """Yield a row that gets its figures when the block ends. It stays empty without a GPU."""
    row: Row = {}
    if device == "cpu" or not shutil.which("nvidia-smi"):
        yield row
        return
    gpu = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = [
        "nvidia-smi",
        f"--id={gpu}",
        "--query-gpu=clocks.sm,power.draw.instant",
        "--format=csv,noheader,nounits",
        f"--loop-ms={SAMPLE_MILLISECONDS}",
    ]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log) as monitor:
            try:
                yield row
            finally:
                monitor.terminate()
        log.seek(0)
        row.update(summarize_samples(log.read()))


def summarize_samples(log: str) -> Row:
    """Summarize nvidia-smi's lines of MHz and watts. Some cards give "[N/A]" for either."""
    samples = np.array(re.findall(r"(?m)^(\d+), ([\d.]+)\n", log), float)
    if not len(samples):
        return {}
    clocks, watts = samples.T
    return {
        "MHz min": float(clocks.min()),
        "MHz p50": float(np.median(clocks)),
        "MHz max": float(clocks.max()),
        "watts mean": float(watts.mean()),
        "watts max": float(watts.max()),
        "clocks": clocks.tolist(),
        "watts": watts.tolist(),
    }
