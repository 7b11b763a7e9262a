"""Lowering a model's ops to TensorRT plans and Triton launches."""

from collections.abc import Mapping
from functools import cache
from hashlib import sha256

from trtgen.engine.compiler import PlanRecipe, Recipe
from trtgen.executor.cuda.prefetch import attention_with_prefetch, matmul_with_prefetch
from trtgen.graph.calls import Call, Lora
from trtgen.graph.low_power import needs_low_power
from trtgen.graph.subgraphs import Subgraph
from trtgen.kernels.compile import Launch, Target
from trtgen.kernels.lora.planner import lora_launches
from trtgen.kernels.matmul.planner import launches_for
from trtgen.step.model import Model
from trtgen.step.ops import Attend, KernelOp, ModelOp, RunSubgraph

Task = str | Launch  # A string is the name of a plan.


class Lowering:
    """Turns ops into tasks, and collects the programs and scratch buffers that they need."""

    def __init__(self, gpu: Target) -> None:
        self._gpu = gpu
        self.recipes: dict[str, Recipe] = {}
        self.scratch_bytes: dict[str, int] = {}  # The keys are global names.
        self._plan_names: dict[bytes, str] = {}
        self.tasks = cache(self._lower)
        self._subgraph_tasks = cache(self._lower_subgraph)

    def _lower(self, op: ModelOp) -> list[Task]:
        if isinstance(op, RunSubgraph):
            return self._subgraph_tasks(op.model, op.subgraph)
        assert isinstance(op, KernelOp)
        launches = op.launches(self._gpu)
        if isinstance(op, Attend):
            launches = [attention_with_prefetch(launch, op) for launch in launches]
        return [self._add_launch(op.model, launch) for launch in launches]

    def _lower_subgraph(self, model: Model, subgraph: Subgraph) -> list[Task]:
        assert subgraph.tokens
        low_power = needs_low_power(model.config, model.precision, subgraph, self._gpu.bandwidth)
        parts, work_rows = model.lower(subgraph._replace(low_power=low_power and not model.target))
        self._reserve(model, {name: row.size * subgraph.tokens for name, row in work_rows.items()})
        tasks: list[Task] = []
        for index, part in enumerate(parts):
            if isinstance(part, Call) and isinstance(part.operation, Lora):
                assert model.adapter_pool
                launches = lora_launches(part, subgraph.tokens, model.adapter_pool, self._gpu)
                tasks += [self._add_launch(model, launch) for launch in launches]
            elif isinstance(part, Call):
                launches = launches_for(part, subgraph.tokens, model.precision.dtype, self._gpu)
                launches = [matmul_with_prefetch(launch, model, subgraph) for launch in launches]
                tasks += [self._add_launch(model, launch) for launch in launches]
            else:
                name = f"{subgraph}.{index}" if index else str(subgraph)
                tasks.append(self._add_plan(model, name, part.SerializeToString()))
        return tasks

    def _add_plan(self, model: Model, name: str, graph: bytes) -> str:
        if model.target:  # The target model's plan cache may serve several drafters.
            name = f"{model.prefix}{name}-{sha256(graph).hexdigest()[:12]}"
        name = self._plan_names.setdefault(graph, name)  # Two kinds of layer may share a plan.
        self.recipes[name] = PlanRecipe(graph)
        return name

    def _add_launch(self, model: Model, launch: Launch) -> Launch:
        self.recipes[launch.kernel.name] = launch.kernel
        self._reserve(model, launch.scratch)
        return launch

    def _reserve(self, model: Model, sizes: Mapping[str, int]) -> None:
        for local_name, size in sizes.items():
            name = model.resolve(local_name, layer=0)
            self.scratch_bytes[name] = max(size, self.scratch_bytes.get(name, 0))
