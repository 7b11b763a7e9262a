"""One prompt's logits, without an executor. A build stores them for the checks at load."""

import numpy as np
from numpy.typing import NDArray

from trtgen.executor.cpu.memory import CpuMemory
from trtgen.graph.calls import Lowered
from trtgen.graph.subgraphs import Subgraph
from trtgen.graph.w8a8 import with_quantized_inputs
from trtgen.kernels.span import Span, blocks_for, own_blocks, state_table
from trtgen.step.batch import Batch
from trtgen.step.model import Model, ModelWeights
from trtgen.step.ops import ModelOp
from trtgen.step.shape import shape_of
from trtgen.step.stages import StepStages


class _AlwaysW8A8(Model):
    """Quantizes the input of every matmul that would do so in a large step on a GPU."""

    def lower(self, subgraph: Subgraph) -> Lowered:
        return with_quantized_inputs(super().lower(subgraph))


def prompt_logits(
    weights: ModelWeights, tokens: list[int], w8a8: bool = False
) -> NDArray[np.float32]:
    """Return the logits after each token."""
    span = Span(tokens, 0, own_blocks(len(tokens)), num_samples=len(tokens))
    num_blocks = num_hybrid_blocks = blocks_for(len(tokens))
    if weights.config.delta:  # Recurrent states are large, and one is enough.
        span.hybrid_table = state_table(num_blocks, {len(tokens): 0})
        num_hybrid_blocks = 1
    stages = StepStages(_AlwaysW8A8(weights) if w8a8 else Model(weights))
    memory = CpuMemory(stages, len(tokens), num_blocks, num_hybrid_blocks)
    memory.write_inputs([span])
    for stage in stages.of(shape_of(Batch([span]))):
        for op in stage.ops:
            if isinstance(op, ModelOp):
                memory.run(op, [span])
    return memory.rows_of("logits", len(tokens), weights.config.vocabulary)
