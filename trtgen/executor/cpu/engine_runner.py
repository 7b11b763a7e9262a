"""An engine folder on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.folder import Engine
from trtgen.engine.update import WeightUpdate
from trtgen.executor.checks import check_engine
from trtgen.executor.cpu.adapters import CpuAdapterMemory
from trtgen.executor.cpu.encoder import CpuEncoder
from trtgen.executor.cpu.executor import SIZES
from trtgen.executor.cpu.memory import CpuMemory
from trtgen.executor.cpu.weights import write_update
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import EncoderRunner, Executor
from trtgen.graph.builder import FLOAT32
from trtgen.kernels.span import Span
from trtgen.step.batch import Batch
from trtgen.step.ops import ModelOp, Op
from trtgen.step.shape import StepShape, shape_of
from trtgen.step.stages import Stage, StepStages


class CpuEngineRunner:
    def __init__(self, engine: Engine, stages: StepStages, limits: Limits) -> None:
        self._engine = engine
        self._stages = stages
        self.drafter = stages.drafter
        self._encoder = CpuEncoder(stages.encoder) if stages.encoder else None
        self.encoder: EncoderRunner | None = self._encoder
        self.vocabulary = engine.config.vocabulary
        self.limits = replace(limits, sizes=SIZES)
        self.block_bytes = stages.block_bytes(FLOAT32.itemsize)
        pool = stages.target.adapter_pool
        self.adapters = CpuAdapterMemory(pool) if pool else None

    def allocate(self, limits: Limits) -> None:
        self.memory = CpuMemory(
            self._stages, limits.max_context, limits.num_blocks, limits.num_hybrid_blocks
        )
        if self._encoder:
            self.memory.arrays |= self._encoder.feature_cache
        if self.adapters:
            self.memory.arrays |= self.adapters.arrays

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
        kv_cache_dtype = self._stages.target.kv_cache_dtype
        check_engine(executor, self._engine, new_plans=False, kv_cache_dtype=kv_cache_dtype)

    def write_weights(self, update: WeightUpdate) -> None:
        target = self._stages.target
        write_update(target, self._engine.precision, update)
        if target.static_shapes:
            for name, table in update.norm_tables(target.weights).items():
                self.memory.arrays[name][:] = table

    def prepare_to_sleep(self) -> None:
        """Do nothing, as the weights are in host memory already and stay there."""

    def sleep(self) -> None:
        self.memory.free_caches()

    def wake(self) -> None:
        """Do nothing, as the KV cache takes its memory again when it is written."""
