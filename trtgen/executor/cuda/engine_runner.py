"""An engine folder on a GPU. It captures the stages of every step as CUDA graphs.

A step that only decodes or verifies is one graph. A step with prompt chunks is several, so that
each number of tokens need not be captured with each number of rows.
"""

from collections.abc import Iterable, Iterator
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.folder import Engine
from trtgen.engine.update import WeightUpdate
from trtgen.executor.checks import check_engine
from trtgen.executor.cuda.adapters import CudaAdapterMemory
from trtgen.executor.cuda.capture import CudaGraph, capture, join
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.encoder import CudaEncoder
from trtgen.executor.cuda.lowering import Lowering
from trtgen.executor.cuda.memory import GpuMemory
from trtgen.executor.cuda.programs import Programs
from trtgen.executor.cuda.runner import step_recipes
from trtgen.executor.cuda.sampler import CudaSampler
from trtgen.executor.cuda.shapes import PaddedShapes
from trtgen.executor.cuda.speculation import SpeculationKernels
from trtgen.executor.cuda.staging import StagingBuffer
from trtgen.executor.cuda.step_inputs import InputPacker
from trtgen.executor.cuda.weights import stored_weights
from trtgen.executor.limits import Limits
from trtgen.executor.memory_plan import scores_bytes
from trtgen.executor.protocol import EncoderRunner, Executor, drafter_info
from trtgen.kernels.slots.source import speculation_source
from trtgen.kernels.span import Span
from trtgen.step.batch import Batch
from trtgen.step.ops import ModelOp, Op, Prepare, SampleTokens
from trtgen.step.shape import PassShape, ProposalShape, StepShape
from trtgen.step.stages import Stage, StageName, StepStages


class CudaEngineRunner:
    """Loads an engine's plans, kernels and weights, and launches the graphs of its steps."""

    def __init__(self, gpu: Gpu, engine: Engine, stages: StepStages, limits: Limits) -> None:
        self._gpu = gpu
        self._engine = engine
        self._stages = stages
        self.limits = limits
        self.drafter = stages.drafter
        self._encoder = CudaEncoder(gpu, stages.encoder) if stages.encoder else None
        self.encoder: EncoderRunner | None = self._encoder
        self.vocabulary = engine.config.vocabulary
        self.block_bytes = stages.block_bytes()
        self.attention_share = _attention_share(stages)
        weight_bytes = sum(stored_weights(model).size for model in stages.models)

        self._packer = InputPacker(stages, gpu.target)
        self.input_sizes = self._packer.sizes(limits)
        self._lowering = self._lower_all_steps()
        recipes = step_recipes(self.vocabulary) | self._lowering.recipes
        if self.drafter:
            recipes["speculation"] = speculation_source(self.vocabulary, self.drafter.vocabulary)
        if self._encoder:
            recipes |= self._encoder.recipes()
        self.programs = Programs(gpu, engine.plans, weight_bytes)
        self.programs.load(recipes)
        self.memory = GpuMemory(gpu, stages, limits, self._lowering.scratch_bytes)
        if self._encoder:
            self.memory.addresses |= self._encoder.allocate()
        pool = stages.target.adapter_pool
        self.adapters = CudaAdapterMemory(gpu, pool) if pool else None
        if self.adapters:
            self.memory.addresses |= self.adapters.addresses
        # The plans and the sampler never run at once, so they share their working memory.
        sizes = [plan.scratch_bytes for plan in self.programs.plans.values()]
        self.workspace = gpu.zeros(max(*sizes, scores_bytes(limits, self.vocabulary)))

    def capture(self, limits: Limits, staging: StagingBuffer, sampler: CudaSampler) -> None:
        self.limits = limits
        self._staging = staging
        self._sampler = sampler
        self._shapes = PaddedShapes(limits)
        self.memory.allocate_caches(limits)
        self.memory.addresses |= staging.addresses | {"logits": sampler.logits}
        if self.drafter:
            self._speculation = SpeculationKernels(
                self._gpu,
                self.programs.modules["speculation"],
                staging,
                sampler,
                self.memory.addresses,
                num_slots=limits.max_batch,
            )

        # These graphs also sample, except those of mixed steps.
        self._forward: dict[PassShape, CudaGraph] = {}
        # These graphs compute logits and sample for mixed steps. The key is the number of rows.
        self._lm_head: dict[int, CudaGraph] = {}
        self._accept: dict[PassShape, CudaGraph] = {}
        self._draft: dict[ProposalShape, CudaGraph] = {}
        self._whole_step: dict[StepShape, CudaGraph] = {}
        self._graph = cache(self._capture_stages)
        for shape in self._all_shapes():
            self._capture_step(shape)
        self._prepare = capture(self._gpu, staging.prepare)
        if self._encoder:
            self._encoder.capture(self.programs, self.workspace)

    def launch(self, batch: Batch, sample_rows: bytes) -> None:
        shape = self._send(batch, sample_rows)
        if shape.updates_drafter and (graph := self._whole_step.get(shape)):
            graph.launch()
        else:
            self._launch_until_sampled(shape)
            self.launch_rest()

    def launch_until_sampled(self, batch: Batch, sample_rows: bytes) -> None:
        self._launch_until_sampled(self._send(batch, sample_rows))

    def sample_again(self, rows: list[int], sample_rows: bytes) -> None:
        """Run the lm_head and the sampler for more of the last step's tokens.

        The last layer's output is still there, because `select` writes another buffer.
        """
        self._staging.send({"rows": rows, "sample_rows": sample_rows}, keep_others=True)
        self._prepare.launch()
        self._lm_head[self._shapes.pad_rows(len(rows))].launch()

    def launch_rest(self) -> None:
        if self._last_shape.updates_drafter:
            self._accept[self._last_shape.forward].launch()
        if self._last_shape.proposal:
            self._draft[self._last_shape.proposal].launch()

    def drafts(self, slot: int) -> list[int]:
        return self._speculation.drafts(slot)

    def logits(self, num_rows: int) -> NDArray[np.float32]:
        """Return the latest logits. After a step that proposes, they are the drafter's."""
        with self._gpu:
            return self._gpu.download(self._sampler.logits, num_rows, self.vocabulary)

    def hidden_states(self, span: Span) -> Iterator[NDArray[np.float32]]:
        """Yield the embedding of a prompt and then each layer's output, outside the graphs."""
        target = self._stages.target
        with self._gpu:
            shape = self._send(Batch([span]), sample_rows=b"")
            self._staging.prepare()
            layers = _only(self._stages.of(shape), "embed", "layer")
            for layer, stage in enumerate(layers, start=-1):
                self._enqueue([stage])
                output = self.memory.addresses[target.resolve("output", layer)]
                yield self._gpu.download(output, len(span.tokens), target.config.hidden)

    def check(self, executor: Executor) -> None:
        kv_cache_dtype = self._stages.target.kv_cache_dtype
        check_engine(executor, self._engine, self.programs.cache.is_new, kv_cache_dtype)
        if self._encoder and self.programs.cache.is_new:
            with self._gpu:
                self._encoder.check()
        self.programs.save()

    def write_weights(self, update: WeightUpdate) -> None:
        self.memory.write_weights(update)

    def prepare_to_sleep(self) -> None:
        self.memory.prepare_to_sleep()

    def sleep(self) -> None:
        self.memory.sleep()

    def wake(self) -> None:
        self.memory.wake()

    def _all_shapes(self) -> list[StepShape]:
        shapes = list(PaddedShapes(self.limits).to_capture(drafter_info(self.drafter, self.limits)))
        if self._stages.target.adapter_pool:
            shapes += [shape.with_adapters() for shape in shapes]
        return shapes

    def _lower_all_steps(self) -> Lowering:
        lowering = Lowering(self._gpu.target)
        shapes = self._all_shapes()
        for stage in dict.fromkeys(each for shape in shapes for each in self._stages.of(shape)):
            for op in stage.ops:
                if isinstance(op, ModelOp):
                    lowering.tasks(op)
        return lowering

    def _capture_step(self, shape: StepShape) -> None:
        stages = self._stages.of(shape)
        layers = _only(stages, "prepare", "embed", "layer")
        lm_head = _only(stages, "lm_head", "sample")
        mixed = shape.forward.mode == "mixed"
        if mixed:
            self._forward[shape.forward] = self._graph(layers, hinted=False)
            self._lm_head[shape.num_rows] = self._graph(lm_head, hinted=False)
        else:
            self._forward[shape.forward] = self._graph(layers + lm_head, hinted=True)
        graphs = [self._forward[shape.forward]]
        if shape.updates_drafter:
            self._accept[shape.forward] = self._graph(_only(stages, "accept"), hinted=not mixed)
            graphs.append(self._accept[shape.forward])
        if shape.proposal:
            self._draft[shape.proposal] = self._graph(_only(stages, "draft"), hinted=True)
            graphs.append(self._draft[shape.proposal])
        if len(graphs) > 1 and not mixed:
            self._whole_step[shape] = join(self._gpu, graphs)

    def _capture_stages(self, stages: tuple[Stage, ...], hinted: bool) -> CudaGraph:
        """Capture stages as one graph. If `hinted`, the L2 cache evicts their weights first."""
        read_once = self.memory.read_once if hinted else []
        return capture(self._gpu, partial(self._enqueue, stages), read_once)

    def _enqueue(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            for op in stage.ops:
                self._enqueue_op(op)

    def _enqueue_op(self, op: Op) -> None:
        match op:
            case Prepare():
                self._staging.prepare()
            case SampleTokens():
                self._sampler.sample(op.num_rows)
            case ModelOp():
                self._enqueue_model_op(op)
            case _:
                self._speculation.enqueue(op)

    def _enqueue_model_op(self, op: ModelOp) -> None:
        def address(name: str) -> int:
            return self.memory.addresses[op.resolve(name)]

        for task in self._lowering.tasks(op):
            self.programs.enqueue(task, address, self.workspace)

    def _send(self, batch: Batch, sample_rows: bytes) -> StepShape:
        shape = self._shapes.of(batch)
        inputs = self._packer.pack(batch, shape, self.limits.max_context)
        inputs["sample_rows"] = sample_rows
        self._staging.send(inputs)
        return shape

    def _launch_until_sampled(self, shape: StepShape) -> None:
        self._forward[shape.forward].launch()
        if shape.forward.mode == "mixed":
            self._lm_head[shape.num_rows].launch()
        self._last_shape = shape


def _only(stages: list[Stage], *names: StageName) -> tuple[Stage, ...]:
    return tuple(stage for stage in stages if stage.name in names)


def _attention_share(stages: StepStages) -> float:
    """Estimate the cost of attention for one query and one key, as a share of a token's cost.

    Attention has two matmuls for each such pair, which run a bit slower than the dense ones.
    """
    caches = stages.target.caches
    width = sum(cache.config.attention_width for cache in caches if not cache.hybrid)
    return 3 * width / stages.target.config.active_weights
