"""Building plans and kernels in child processes.

TensorRT's builder runs one build at a time in a process, cannot be interrupted, and can crash.
The child compiles a plan's kernels too: in a process that has loaded a 16-bit plan, they would use
TF32. Triton stays out of the caller's process in the same way.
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

Built = tuple[bytes, bytes]  # a `Plan` or a `Binary`


class Recipe(Protocol):
    def key(self) -> bytes:
        """All that the result depends on, apart from the GPU."""

    def build(self, target: Target) -> Built: ...


class PlanRecipe(NamedTuple):
    graph: bytes

    def key(self) -> bytes:
        return f"{tensorrt.version()} {os.getenv(tensorrt.TF32)}".encode() + self.graph

    def build(self, target: Target) -> Plan:
        return build_with_kernels(partial(tensorrt.build_plan, self.graph), target)


def build_with_kernels(
    build: Callable[[], bytes], target: Target, use: Callable[[Loaded], object] = Loaded.context
) -> Plan:
    """A plan, and the kernels that are compiled as we `use` it."""
    reached = _use_gpu(target)
    plan = Plan(build())
    if not reached:  # then the caller's process compiles them, as it loads the plan
        return plan
    with suppress(TrtgenError), closing(Loaded(plan, target.ordinal)) as loaded:
        use(loaded)
        plan = plan._replace(kernels=loaded.kernels())
    return plan


def workers(target: Target, free_gpu_bytes: int, weight_bytes: int) -> int:
    """How many children build at once. A small model must not need a host with much memory."""
    if not tensorrt.is_rtx():  # TensorRT proper times its kernels, so it needs a quiet GPU
        return 0 if target.exclusive else 1
    if named := os.environ.get(WORKERS_VARIABLE):
        return whole_number(WORKERS_VARIABLE, int(named) if named.isdecimal() else named, 1)
    cores = min(host.visible_cores(), math.ceil(host.cpu_quota() or MAX_WORKERS))
    by_host = (SPARE_HOST_BYTES + weight_bytes * 3 // 2) // HOST_BYTES_PER_WORKER
    return max(1, min(cores, MAX_WORKERS, by_host, free_gpu_bytes // GPU_BYTES_PER_WORKER))


def build_all(recipes: Sequence[Recipe], target: Target, children: int) -> list[Built]:
    """Without `children`, this process builds them."""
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
    """A child sees the GPUs that its parent sees, MIG instances too, under the same numbers."""
    from cuda.core import Device

    try:
        Device(target.ordinal).set_current()
    except Exception:  # there is none, or it admits no second process
        return False
    return True
