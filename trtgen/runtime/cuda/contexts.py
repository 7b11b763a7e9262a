"""Getting an execution context for every shape: from the plan cache, or else by building."""

from contextlib import suppress

from trtgen.engine.plans import PlanCache
from trtgen.engine.tensorrt import Context, Plan
from trtgen.errors import TrtgenError
from trtgen.graph.shapes import Shape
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
    missing = [shape for shape in shapes if shape not in contexts]
    new = cache.build(missing, gpu.uuid, gpu.free_bytes())
    for shape, plan in new.items():
        load(shape, plan)
    return contexts, new
