"""Plans and kernels on a GPU, from the plan cache."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import LaunchConfig, ObjectCode, Stream, launch

from trtgen.backends.tensorrt import Context, Loaded, Plan, loading
from trtgen.engine import compiler
from trtgen.engine.compiler import Built, PlanRecipe, Recipe
from trtgen.engine.plan_cache import PlanCache
from trtgen.executor.cuda.capture import start_early
from trtgen.executor.cuda.driver import Gpu, call, device_errors
from trtgen.kernels.compile import Binary, Launch

SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
SCALARS = {"i32": np.int32, "fp32": np.float32}

# cuda.core never unloads code, so a process loads each binary only once.
_loaded = cache(ObjectCode.from_cubin)


class Module:
    """Compiled kernels. They are launched while a graph is captured, so speed does not matter."""

    def __init__(self, gpu: Gpu, binary: Binary) -> None:
        self._gpu = gpu
        self._triton = json.loads(binary.launch or "{}")
        self._code = _loaded(binary.code)

    def launch(
        self,
        name: str,
        grid: tuple[int, ...],
        threads: int,
        *arguments: Any,
        cooperative: bool = False,
    ) -> None:
        """Queue a kernel. An int argument has 64 bits. Cooperative blocks all run at once."""
        with device_errors(f"Loading the kernel {name}"):
            kernel = self._code.get_kernel(name)
        if shared := self._triton.get("shared", 0):
            call(cu.cuKernelSetAttribute, SHARED_BYTES, shared, kernel.handle, self._gpu.handle)
        config = LaunchConfig(grid, block=threads, shmem_size=shared, is_cooperative=cooperative)
        with device_errors(f"Launching the kernel {name}"):
            launch(Stream.from_handle(self._gpu.stream), config, kernel, *arguments)

    def launch_triton(self, name: str, programs: int, values: Mapping[str, Any]) -> None:
        """Triton's kernels take two more pointers, to scratch memory that ours do not use."""
        kinds = self._triton["arguments"].items()
        arguments = (SCALARS.get(kind, int)(values.get(argument, 0)) for argument, kind in kinds)
        if self._triton["early"]:
            start_early(self._gpu)
        self.launch(name, (programs,), self._triton["threads"], *arguments, 0, 0)


class Programs:
    """The TensorRT plans and the compiled kernels of one model, by name."""

    def __init__(self, gpu: Gpu, folder: Path, weight_bytes: int) -> None:
        children = compiler.workers(gpu.target, gpu.free_bytes(), weight_bytes)
        self._gpu = gpu
        self.cache = PlanCache(folder, gpu.target, children)
        self.modules: dict[str, Module] = {}
        self.plans: dict[str, Loaded] = {}
        self.contexts: dict[str, Context] = {}

    def load(self, recipes: Mapping[str, Recipe]) -> None:
        def use(name: str, built: Built) -> None:
            if isinstance(recipes[name], PlanRecipe):
                self.contexts[name] = self.add_plan(name, Plan(*built)).context()
            else:
                self.modules[name] = Module(self._gpu, Binary(*built))

        self.cache.load(recipes, use)

    def add_plan(self, name: str, plan: Plan) -> Loaded:
        # The first plan that a process loads decides whether all kernels compiled there use TF32.
        with loading(exact_fp32=True):
            loaded = Loaded(plan, self._gpu.target.ordinal)
        self.plans[name] = loaded
        self._gpu.on_close(loaded.close)
        return loaded

    def enqueue(self, task: str | Launch, address: Callable[[str], int], workspace: int) -> None:
        """Queue a plan by its name, or a Triton kernel. `address` finds the memory it names."""
        if isinstance(task, str):
            context = self.contexts[task]
            context.bind(address, workspace)
            context.enqueue(self._gpu.stream)
            return
        values = {
            parameter: address(value) if isinstance(value, str) else value
            for parameter, value in task.arguments.items()
        }
        self.modules[task.kernel.name].launch_triton(task.kernel.function, task.grid, values)

    def save(self) -> None:
        with self._gpu:
            self.cache.save({name: plan.kernels for name, plan in self.plans.items()})
