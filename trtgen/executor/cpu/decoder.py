"""An engine folder as the CPU executor's model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen import host
from trtgen.engine.cpu_decoder import CpuDecoder
from trtgen.engine.folder import Engine
from trtgen.engine.weights import layout
from trtgen.errors import TrtgenError
from trtgen.executor.checks import check_engine
from trtgen.executor.cpu.executor import SIZES
from trtgen.executor.limits import Limits, gib
from trtgen.executor.protocol import Executor
from trtgen.graph.builder import FLOAT32
from trtgen.graph.inputs import Precision, aliases, stored_tensors
from trtgen.kernels.layers import block_bytes
from trtgen.kernels.span import Span
from trtgen.models.quantized.arrays import blocks


class DecoderOnCpu:
    """A CPU multiplies in FP32, so the weights are widened once, if the memory allows.

    With `gpu_forms` they are not, and it runs the very graphs that TensorRT gets.
    """

    def __init__(self, engine: Engine, limits: Limits, gpu_lowering: bool = False) -> None:
        self._engine, self._gpu_lowering, self.vocabulary = (
            engine,
            gpu_lowering,
            engine.config.vocabulary,
        )
        self.limits = replace(limits, sizes=SIZES)
        self.block_bytes = block_bytes(engine.config, FLOAT32.itemsize)
        if engine.weights.size > (free := host.free_memory()):
            raise TrtgenError(
                f"The weights take {gib(engine.weights.size)}, and only {gib(free)} are free."
            )
        self._precision, self._weights = engine.precision, engine.weights.load()
        wide = Precision(FLOAT32)
        if (
            not gpu_lowering
            and self._precision != wide
            and layout(engine.config, wide)[1] < free / 2
        ):
            self._precision, self._weights = wide, _widened(engine, self._weights)

    def allocate(self, limits: Limits) -> None:
        sizes = limits.max_context, limits.blocks, limits.num_hybrid_blocks, self._gpu_lowering
        self.decoder = CpuDecoder(self._engine.config, self._precision, self._weights, *sizes)

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        return self.decoder.forward(spans)

    def hidden_states(self, span: Span) -> Iterator[NDArray[np.float32]]:
        return map(np.copy, self.decoder.hidden_states([span]))

    def check(self, executor: Executor) -> None:
        check_engine(executor, self._engine, new_plans=False)


def _widened(engine: Engine, stored: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The same weights, laid out as those of an FP32 engine."""
    config, wide = engine.config, Precision(FLOAT32)
    offsets, size = layout(config, wide)
    content, arrays = np.empty(size, np.uint8), dict[str, NDArray[Any]]()
    for name, (_, shape) in stored_tensors(config, wide).items():
        arrays[name] = np.ndarray(shape, FLOAT32, content, offsets[name])
        module = name.removesuffix(".weight")
        if packing := engine.precision.packings.get(module):
            parts = {part: stored[f"{module}.{part}"] for part in packing.tensors(*shape)}
            for rows in blocks(*shape, times=8):
                arrays[name][rows] = packing.widen(parts, shape[1], rows)
        else:
            arrays[name][:] = stored[name]
    if "head" in engine.precision.packings:
        arrays["embedding.weight" if config.tied else "head.weight"] *= stored["head.column_scales"]
    return arrays | {alias: arrays[name] for alias, (name, _) in aliases(config, wide).items()}
