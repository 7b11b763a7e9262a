"""Getting an execution context for every shape: from the plan cache, or else by building."""

from contextlib import suppress

from trtgen.engine.plans import PlanCache
from trtgen.engine.tensorrt import Context, Plan
from trtgen.errors import TrtgenError
from trtgen.graph.shapes import Shape
from trtgen.reporting import progress
from trtgen.runtime.cuda.driver import Gpu


def load_contexts(
    gpu: Gpu, cache: PlanCache, shapes: list[Shape]
) -> tuple[dict[Shape, Context], dict[Shape, Plan]]:
    """The contexts, and the plans among them that are new and so have not been checked."""
    contexts = {}

    def load(shape: Shape, plan: Plan) -> None:
        contexts[shape] = Context(plan)
        gpu.on_close(contexts[shape].close)

    for shape in shapes:
        if plan := cache.read(shape):
            with suppress(TrtgenError):  # such as after a change of driver
                load(shape, plan)
    new = cache.build([shape for shape in shapes if shape not in contexts], gpu.uuid)
    for shape in progress(new, "Compiling kernels", len(new)):
        load(shape, new[shape])
    return contexts, new
