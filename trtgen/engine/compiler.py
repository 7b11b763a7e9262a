"""Building a plan in a child process.

TensorRT's builder runs one build at a time in a process, cannot be interrupted, and can crash.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from trtgen.engine import tensorrt
from trtgen.engine.tensorrt import Context, Plan
from trtgen.errors import TrtgenError

MAX_WORKERS = 16
GPU_BYTES_PER_WORKER = 2**31


def workers(free_gpu_bytes: int) -> int:
    """How many plans to build at once."""
    if not tensorrt.is_rtx():  # TensorRT proper times its kernels, so it needs a quiet GPU
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores, MAX_WORKERS, free_gpu_bytes // GPU_BYTES_PER_WORKER))


def compile_plan(graph: bytes, gpu_uuid: str) -> Plan:
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": gpu_uuid}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-c", f"import {__name__} as m; m.child()", folder]
        child = subprocess.run(
            command, input=graph, capture_output=True, env=os.environ | variables
        )
        if child.returncode == 0:
            return Plan(*(Path(folder, name).read_bytes() for name in Plan._fields))
    message = child.stderr.decode(errors="replace").strip()
    if child.returncode != 1:
        message = f"TensorRT died with status {child.returncode}. {message}\n{tensorrt.CURE}"
    raise TrtgenError(message)


def child() -> None:
    try:
        plan = Plan(tensorrt.build_plan(sys.stdin.buffer.read()))
    except TrtgenError as error:
        sys.exit(str(error))
    # Loading compiles the kernels. If the GPU admits no second process, the parent does that.
    with suppress(TrtgenError), closing(Context(plan)) as context:
        plan = plan._replace(kernels=context.kernels())
    for name, content in plan._asdict().items():
        Path(sys.argv[1], name).write_bytes(content)
