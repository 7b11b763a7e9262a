"""Building TensorRT plans and compiling kernels, in child processes.

TensorRT's builder runs one build at a time in a process, cannot be interrupted, and can crash. The
child also compiles the kernels of a plan, so that many plans are compiled at once. Children also
keep Triton out of the caller's process.
"""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from trtgen import host
from trtgen.backends import tensorrt
from trtgen.backends.tensorrt import Loaded, Plan
from trtgen.child import Worker
from trtgen.errors import TrtgenError, whole_number
from trtgen.kernels.compile import Target
from trtgen.reporting import in_parallel

MAX_WORKERS = 16
GPU_BYTES_PER_WORKER = 2**31
HOST_BYTES_PER_WORKER = 450 * 2**20
SPARE_HOST_BYTES = 1400 * 2**20
WORKERS_VARIABLE = "TRTGEN_BUILDERS"

Built = tuple[bytes, bytes]  # A `Plan` or a `Binary`.


class Recipe(Protocol):
    """Something that can be built for a GPU and kept in the plan cache."""

    def key(self) -> bytes:
        """Return all that the result depends on, apart from the GPU."""

    def build(self, target: Target) -> Built: ...


class PlanRecipe(NamedTuple):
    graph: bytes  # A serialized ONNX model.

    def key(self) -> bytes:
        return f"{tensorrt.version()} {os.getenv(tensorrt.TF32)}".encode() + self.graph

    def build(self, target: Target) -> Plan:
        return build_with_kernels(partial(tensorrt.build_plan, self.graph), target)


def build_with_kernels(
    build: Callable[[], bytes], target: Target, use: Callable[[Loaded], object] = Loaded.context
) -> Plan:
    """Build a plan, and attach the kernels that TensorRT-RTX compiles while `use` runs on it."""
    has_gpu = _use_gpu(target)
    plan = Plan(build())
    if not has_gpu:  # The caller's process then compiles the kernels as it loads the plan.
        return plan
    with suppress(TrtgenError), closing(Loaded(plan, target.ordinal)) as loaded:
        use(loaded)
        plan = plan._replace(kernels=loaded.kernels())
    return plan


def workers(target: Target, free_gpu_bytes: int, weight_bytes: int) -> int:
    """Choose how many children build at once. Their memory stays in proportion to the model's."""
    if not tensorrt.is_rtx():  # Standard TensorRT times its kernels, so it needs a quiet GPU.
        return 0 if target.exclusive else 1
    if setting := os.environ.get(WORKERS_VARIABLE):
        return whole_number(WORKERS_VARIABLE, int(setting) if setting.isdecimal() else setting, 1)
    cores = min(host.visible_cores(), math.ceil(host.cpu_quota() or MAX_WORKERS))
    by_host_memory = (SPARE_HOST_BYTES + weight_bytes * 3 // 2) // HOST_BYTES_PER_WORKER
    by_gpu_memory = free_gpu_bytes // GPU_BYTES_PER_WORKER
    return max(1, min(cores, MAX_WORKERS, by_host_memory, by_gpu_memory))


def build_all(recipes: Sequence[Recipe], target: Target, children: int) -> list[Built]:
    """Build the recipes in this many child processes, or with 0 in this process."""
    idle: SimpleQueue[Worker] = SimpleQueue()

    def in_a_child(recipe: Recipe) -> Built:
        worker = idle.get()
        try:
            return worker.call(recipe.build, target)
        finally:
            idle.put(worker)

    if not children:
        return [recipe.build(target) for recipe in recipes]
    with ExitStack() as started:
        for _ in range(min(children, len(recipes))):
            # With one heap, the threads that compile kernels reuse what the builder has freed.
            worker = Worker({"MALLOC_ARENA_MAX": "1"}, tensorrt.CURE)
            idle.put(started.enter_context(closing(worker)))
        return in_parallel(in_a_child, recipes, "Building plans", children)


def _use_gpu(target: Target) -> bool:
    """Make the target GPU the current device, and tell whether that worked.

    A child sees the GPUs and MIG instances that its parent sees, under the same numbers.
    """
    from cuda.core import Device

    try:
        Device(target.ordinal).set_current()
    except Exception:  # There is no GPU, or it admits no second process.
        return False
    return True
