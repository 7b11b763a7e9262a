"""Building a plan in a child process.

TensorRT's builder runs one build at a time in a process, cannot be interrupted, and can crash.
The child compiles the kernels too: in a process that has loaded a 16-bit plan, they would use TF32.
"""

import json
import math
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from trtgen import host
from trtgen.backends import tensorrt
from trtgen.backends.tensorrt import Loaded, Plan
from trtgen.child import failure, run_in_child
from trtgen.engine.signature import Size
from trtgen.errors import TrtgenError, whole_number

MAX_WORKERS = 16
GPU_BYTES_PER_WORKER = 2**31
HOST_BYTES_PER_WORKER, HOST_BYTES_PER_GRAPH_BYTE = 200 * 2**20, 2000
SPARE_HOST_BYTES = 1400 * 2**20
WORKERS_VARIABLE = "TRTGEN_BUILDERS"


def workers(free_gpu_bytes: int, weight_bytes: int, graph_bytes: int) -> int:
    """How many plans to build at once. A small model must not need a host with much memory."""
    if not tensorrt.is_rtx():  # TensorRT proper times its kernels, so it needs a quiet GPU
        return 1
    if named := os.environ.get(WORKERS_VARIABLE):
        return whole_number(WORKERS_VARIABLE, int(named) if named.isdecimal() else named, 1)
    cores = min(host.visible_cores(), math.ceil(host.cpu_quota() or MAX_WORKERS))
    each = HOST_BYTES_PER_WORKER + HOST_BYTES_PER_GRAPH_BYTE * graph_bytes
    by_host = (SPARE_HOST_BYTES + weight_bytes * 3 // 2) // each
    return max(1, min(cores, MAX_WORKERS, by_host, free_gpu_bytes // GPU_BYTES_PER_WORKER))


def compile_plan(graph: bytes, gpu_uuid: str) -> Plan:
    return _in_child(_compile, graph, gpu_uuid)


def compile_file(path: Path, profiles: list[dict[str, Size]], gpu_uuid: str) -> Plan:
    return _in_child(_compile_file, json.dumps([str(path), profiles]).encode(), gpu_uuid)


def _in_child(function: Callable[[str], None], job: bytes, gpu_uuid: str) -> Plan:
    # With one heap, the threads that compile the kernels reuse the memory that the builder freed.
    variables = {"CUDA_VISIBLE_DEVICES": gpu_uuid, "MALLOC_ARENA_MAX": "1"}
    with tempfile.TemporaryDirectory() as folder:
        child = run_in_child(function, folder, stdin=job, variables=variables)
        if child.returncode == 1:
            raise TrtgenError(failure(child))
        if child.returncode:
            raise TrtgenError(f"TensorRT could not build a plan. {failure(child)}\n{tensorrt.CURE}")
        return Plan(*(Path(folder, name).read_bytes() for name in Plan._fields))


def _compile(folder: str) -> None:
    _hand_over(Plan(tensorrt.build_plan(sys.stdin.buffer.read())), [], folder)


def _compile_file(folder: str) -> None:
    path, profiles = json.load(sys.stdin)
    _hand_over(Plan(tensorrt.build_plan(Path(path), profiles)), profiles, folder)


def _hand_over(plan: Plan, profiles: list[dict[str, Size]], folder: str) -> None:
    # Loading compiles the kernels. If the GPU admits no second process, the parent does that.
    with suppress(TrtgenError), closing(Loaded(plan, gpu_uuid="")) as loaded:
        context = loaded.context()
        for index, sizes in enumerate(profiles):
            context.fix_shapes(index, sizes, stream=0)
        plan = plan._replace(kernels=loaded.kernels())
    for name, content in plan._asdict().items():
        Path(folder, name).write_bytes(content)
