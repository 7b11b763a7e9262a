"""An engine folder on the GPU: its plans, weights and cache."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from trtgen.backends.tensorrt import Context, Loaded, Plan
from trtgen.engine import compiler
from trtgen.engine.folder import Engine
from trtgen.engine.plans import PlanCache
from trtgen.engine.weights import Bytes
from trtgen.errors import TrtgenError
from trtgen.graph.inputs import cache_planes
from trtgen.graph.shapes import DraftBuckets, Shape
from trtgen.runtime.cuda.driver import Gpu, OutOfMemory
from trtgen.runtime.cuda.kernels import Module, Source
from trtgen.runtime.executor import Executor
from trtgen.runtime.memory import cache_bytes, does_not_fit, gib, output_sizes
from trtgen.runtime.replay import check_plan

KEPT_SHARE = 1 / 3  # of the L2 cache: a step's keys and values stay there if they take no more


def kernel_source(engine: Engine) -> Source:
    constants = {
        "MAX_BATCH": engine.buckets.max_batch,
        "CAPACITY": engine.buckets.capacity,
        "HEAD_DIM": engine.spec.head_dim,
        "ITEM_BYTES": engine.dtype.itemsize,
    }
    return Source(("move.cu",), constants)


class EngineNetwork:
    """Without `check_plans`, new plans run even if they are wrong, and are not kept."""

    def __init__(self, gpu: Gpu, engine: Engine, check_plans: bool) -> None:
        self._gpu, self._engine = gpu, engine
        self.buckets, self.vocabulary = engine.buckets, engine.vocabulary
        free = gpu.free_bytes()
        too_big = does_not_fit(engine, f"the {gpu.name}, which has {gib(free)} free")
        if engine.weights.size + cache_bytes(engine) > free:
            raise too_big

        self._plans = PlanCache(engine.plans, gpu.name, graphs := engine.graphs())
        self._loaded: dict[Shape, Loaded] = {}
        self._contexts: dict[Shape, Context] = {}
        new = self._load_plans(max(map(len, graphs.values())))
        self._unchecked = new if check_plans else {}
        try:
            self._allocate()
        except OutOfMemory:
            raise too_big from None
        self._kernels = Module(gpu, kernel_source(engine))

    def step(self, shape: Shape, inputs: Mapping[str, int]) -> Callable[[], None]:
        planes, rows = cache_planes(self._engine.spec), self.buckets.max_batch
        row_bytes = cache_bytes(self._engine) // len(planes) // rows
        first = self.cache + self.buckets.first_row(shape) * row_bytes
        cache = {name: first + n * rows * row_bytes for n, name in enumerate(planes)}
        context = self._contexts[shape]
        context.bind({**self._constants, **self.outputs, **cache, **inputs}, self._scratch)
        return partial(context.enqueue, int(self._gpu.stream))

    def read_once(self, shape: Shape) -> list[range]:
        buckets, size = self.buckets, cache_bytes(self._engine)
        read = size * shape.rows * shape.window / (buckets.max_batch * buckets.capacity)
        stays = read <= KEPT_SHARE * self._gpu.l2_bytes
        return [self._matrices] if stays else [self._matrices, range(self.cache, self.cache + size)]

    def move(self, source: int, target: int, length: int) -> None:
        grid = 16, self._engine.spec.kv_heads, 2 * self._engine.spec.layers
        self._kernels.launch("move_row", grid, 256, (self.cache, source, target, length))

    def check(self, executor: Executor) -> None:
        new, self._unchecked = self._unchecked, {}
        for shape in sorted(new, key=lambda shape: not shape.in_entry):  # prefills first
            if not isinstance(self.buckets, DraftBuckets):  # a draft cannot change a result
                check_plan(executor, self._engine, shape)
        self._plans.write({s: Plan(new[s].engine, self._loaded[s].kernels()) for s in new})

    def _load_plans(self, graph_bytes: int) -> dict[Shape, Plan]:
        """Load a plan for each shape, and return those that had to be built."""
        gpu = self._gpu

        def load(shape: Shape, plan: Plan) -> None:
            self._loaded[shape] = loaded = Loaded(plan, gpu.uuid)
            gpu.on_close(loaded.close)
            self._contexts[shape] = loaded.context()

        for shape in self.buckets.shapes:
            if plan := self._plans.read(shape):
                with suppress(TrtgenError):  # such as after a change of driver
                    load(shape, plan)
        missing = [shape for shape in self.buckets.shapes if shape not in self._contexts]
        workers = compiler.workers(gpu.free_bytes(), self._engine.weights.size, graph_bytes)
        new = self._plans.build(missing, gpu.uuid, workers)
        for shape, plan in new.items():
            load(shape, plan)
        return new

    def _allocate(self) -> None:
        gpu, engine = self._gpu, self._engine
        weights = gpu.zeros(engine.weights.size)

        def upload(offset: int, chunk: Bytes) -> None:
            with gpu:  # on one of the readers' threads
                gpu.upload(weights + offset, chunk)

        engine.weights.read(upload)
        self._matrices = range(weights, weights + engine.weights.matrix_bytes)
        self._constants = {name: weights + at for name, at in engine.weights.offsets.items()}
        for name, table in engine.tables(engine.weights).items():
            self._constants[name] = gpu.uploaded(table)
        self.outputs = {name: gpu.zeros(4 * size) for name, size in output_sizes(engine).items()}
        self.cache = gpu.zeros(cache_bytes(engine))
        # No two contexts ever run at once, so they share their working memory.
        self._scratch = gpu.zeros(max(loaded.scratch_bytes for loaded in self._loaded.values()))
