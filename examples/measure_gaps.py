"""Is a spike the GPU's or the host's? Usage: python examples/measure_gaps.py [ENGINE]"""

import gc
import sys
import time

import numpy as np

from trtgen import Generator

with Generator(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2") as generator:
    gc.freeze()  # The garbage collector need never again scan what has been loaded so far.
    stream = generator.stream("The harbour", max_new_tokens=64, ignore_eos=True)
    times = [(time.perf_counter(), chunk.device_time) for chunk in stream]

for name, gaps in zip(("delivered", "on the device"), np.diff(times, axis=0).T, strict=True):
    p50, p99, worst = np.percentile(gaps * 1e3, [50, 99, 100])
    print(f"{name}: p50 {p50:.3f} ms, p99 {p99:.3f} ms, max {worst:.3f} ms")
