"""Building a plan in a child process.

TensorRT's builder runs one build at a time in a process, cannot be interrupted, and can crash.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from trtgen.engine import tensorrt
from trtgen.errors import TrtgenError

MAX_WORKERS = 16


def workers() -> int:
    """How many plans to build at once. TensorRT proper times kernels, so it needs a quiet GPU."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, MAX_WORKERS) if tensorrt.is_rtx() else 1


def compile_plan(graph: bytes, gpu_uuid: str) -> bytes:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        # TensorRT-RTX's plans suit any GPU, so its builders need not take GPU memory.
        "CUDA_VISIBLE_DEVICES": "-1" if tensorrt.is_rtx() else gpu_uuid,
    }
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan")
        command = [sys.executable, "-P", "-c", f"import {__name__} as m; m.child()", str(plan)]
        child = subprocess.run(command, input=graph, capture_output=True, env=environment)
        if child.returncode == 0:
            return plan.read_bytes()
    message = child.stderr.decode(errors="replace").strip()
    if child.returncode != 1:
        message = (
            f"TensorRT's builder died with status {child.returncode}. {message}\n{tensorrt.CURE}"
        )
    raise TrtgenError(message)


def child() -> None:
    try:
        Path(sys.argv[1]).write_bytes(tensorrt.build_plan(sys.stdin.buffer.read()))
    except TrtgenError as error:
        sys.exit(str(error))
