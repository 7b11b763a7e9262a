"""Building a plan in a child process.

TensorRT's builder runs one build at a time in a process, cannot be interrupted, and can crash.
"""

import json
import math
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from trtgen import host
from trtgen.child import failure, run_in_child
from trtgen.engine import tensorrt
from trtgen.engine.signature import Profile
from trtgen.engine.tensorrt import Loaded, Plan
from trtgen.errors import TrtgenError

MAX_WORKERS = 16
GPU_BYTES_PER_WORKER = 2**31


class Target(NamedTuple):
    gpu_uuid: str
    dtype: str

    @property
    def variables(self) -> dict[str, str]:
        # Whatever its builder flag says, TensorRT-RTX would round FP32 operands to TF32's 11 bits.
        exact = {"NVIDIA_TF32_OVERRIDE": "0"} if self.dtype == "float32" else {}
        return {"CUDA_VISIBLE_DEVICES": self.gpu_uuid, **exact}


def workers(free_gpu_bytes: int) -> int:
    """How many plans to build at once."""
    if not tensorrt.is_rtx():  # TensorRT proper times its kernels, so it needs a quiet GPU
        return 1
    cores = min(host.visible_cores(), math.ceil(host.cpu_quota() or MAX_WORKERS))
    return max(1, min(cores, MAX_WORKERS, free_gpu_bytes // GPU_BYTES_PER_WORKER))


def compile_plan(graph: bytes, target: Target) -> Plan:
    return _in_child(_compile, graph, target)


def compile_file(path: Path, profiles: list[Profile], target: Target) -> bytes:
    return _in_child(_compile_file, json.dumps([str(path), profiles]).encode(), target).engine


def _in_child(function: Callable[[str], None], job: bytes, target: Target) -> Plan:
    with tempfile.TemporaryDirectory() as folder:
        child = run_in_child(function, folder, stdin=job, variables=target.variables)
        if child.returncode == 1:
            raise TrtgenError(failure(child))
        if child.returncode:
            raise TrtgenError(f"TensorRT could not build a plan. {failure(child)}\n{tensorrt.CURE}")
        return Plan(*(Path(folder, name).read_bytes() for name in Plan._fields))


def _compile(folder: str) -> None:
    plan = Plan(tensorrt.build_plan(sys.stdin.buffer.read()))
    # Loading compiles the kernels. If the GPU admits no second process, the parent does that.
    with suppress(TrtgenError), closing(Loaded(plan)) as loaded:
        loaded.context()
        plan = plan._replace(kernels=loaded.kernels())
    _hand_over(plan, folder)


def _compile_file(folder: str) -> None:
    path, profiles = json.load(sys.stdin)
    _hand_over(Plan(tensorrt.build_plan(Path(path), profiles)), folder)


def _hand_over(plan: Plan, folder: str) -> None:
    for name, content in plan._asdict().items():
        Path(folder, name).write_bytes(content)
