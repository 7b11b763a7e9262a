"""An engine folder on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen import host
from trtgen.engine.draft_head import DraftHeadEngine
from trtgen.engine.folder import Engine
from trtgen.engine.weights import layout
from trtgen.errors import TrtgenError
from trtgen.executor.checks import check_engine
from trtgen.executor.cpu.executor import SIZES
from trtgen.executor.cpu.memory import CpuMemory
from trtgen.executor.kv_cache_size import gib
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import Executor
from trtgen.graph.builder import FLOAT32
from trtgen.graph.inputs import Precision, aliases, stored_tensors
from trtgen.kernels.span import Span
from trtgen.models.quantized.arrays import blocks
from trtgen.step.batch import Batch
from trtgen.step.model import ModelWeights
from trtgen.step.ops import ModelOp, Op
from trtgen.step.shape import StepShape, shape_of
from trtgen.step.stages import Stage, StepStages


class CpuEngineRunner:
    def __init__(self, engine: Engine, stages: StepStages, limits: Limits) -> None:
        self._engine = engine
        self._stages = stages
        self.drafter = stages.drafter
        self.vocabulary = engine.config.vocabulary
        self.limits = replace(limits, sizes=SIZES)
        self.block_bytes = stages.block_bytes(FLOAT32.itemsize)

    def allocate(self, limits: Limits) -> None:
        self.memory = CpuMemory(
            self._stages, limits.max_context, limits.blocks, limits.num_hybrid_blocks
        )

    def stages(self, shape: StepShape) -> list[Stage]:
        return self._stages.of(shape)

    def prepare(self, spans: Sequence[Span]) -> None:
        self.memory.write_inputs(spans)

    def run(self, op: Op, spans: Sequence[Span]) -> None:
        assert isinstance(op, ModelOp)
        self.memory.run(op, spans)

    def logits(self, num_rows: int) -> NDArray[np.float32]:
        return self.memory.rows_of("logits", num_rows, self.vocabulary)

    def hidden_states(self, span: Span) -> Iterator[NDArray[np.float32]]:
        """Yield the embedding of a prompt, and then each layer's output."""
        self.prepare([span])
        target = self._stages.target
        stages = self.stages(shape_of(Batch([span])))
        layers = [stage for stage in stages if stage.name in ("embed", "layer")]
        for layer, stage in enumerate(layers, start=-1):
            for op in stage.ops:
                self.run(op, [span])
            output = target.resolve("output", layer)
            yield self.memory.rows_of(output, len(span.tokens), target.config.hidden).copy()

    def check(self, executor: Executor) -> None:
        check_engine(executor, self._engine, new_plans=False)


def weights_for_cpu(engine: Engine | DraftHeadEngine, gpu_lowering: bool) -> ModelWeights:
    """Read the weights, and widen them to FP32 if memory allows, as a CPU multiplies in FP32.

    With `gpu_lowering` they stay as they are, and run in the very graphs that TensorRT gets.
    """
    free = host.free_memory()
    if engine.weights.size > free:
        raise TrtgenError(
            f"The weights take {gib(engine.weights.size)}, and only {gib(free)} are free. "
            'Try quantize="int4" or "int8", or a smaller model.'
        )
    stored = engine.weights.load()
    fp32 = Precision(FLOAT32)
    if gpu_lowering or engine.precision == fp32 or layout(engine.config, fp32)[1] >= free / 2:
        return ModelWeights(engine.config, engine.precision, stored, static_shapes=gpu_lowering)
    return ModelWeights(engine.config, fp32, _widened(engine, stored), static_shapes=False)


def _widened(
    engine: Engine | DraftHeadEngine, stored: dict[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Return the same weights, laid out as those of an FP32 engine."""
    config = engine.config
    fp32 = Precision(FLOAT32)
    offsets, num_bytes = layout(config, fp32)
    content = np.empty(num_bytes, np.uint8)
    arrays: dict[str, NDArray[Any]] = {}
    for name, (_, shape) in stored_tensors(config, fp32).items():
        arrays[name] = np.ndarray(shape, FLOAT32, content, offsets[name])
        module = name.removesuffix(".weight")
        if packing := engine.precision.packings.get(module):
            parts = {part: stored[f"{module}.{part}"] for part in packing.tensors(*shape)}
            for rows in blocks(*shape, times=8):
                arrays[name][rows] = packing.dequantize(parts, shape[1], rows)
        else:
            arrays[name][:] = stored[name]
    if "head" in engine.precision.packings:
        arrays["embedding.weight" if config.tied else "head.weight"] *= stored["head.column_scales"]
    return arrays | {alias: arrays[name] for alias, (name, _) in aliases(config, fp32).items()}
