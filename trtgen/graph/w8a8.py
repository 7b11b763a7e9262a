"""Deciding in which steps a matmul with 8-bit weights also quantizes its activations (W8A8).

The 8-bit tensor cores are twice as fast. A small step gains nothing from that, as it waits for its
weights, and quantizing would cost it a kernel for each matmul.
"""

from trtgen.graph.calls import Call, Lowered, Matmul
from trtgen.graph.packing import Packing
from trtgen.models.config import Experts

MIN_TOKENS = 17  # On a GPU, that means the bucket of 64 tokens and all larger ones.
MIN_TOKENS_PER_EXPERT = 32  # This bounds the average over the experts.


def quantizes_input(packing: Packing | None, experts: Experts | None, tokens: int | str) -> bool:
    """The CPU's lowering, in which `tokens` is the name of a dynamic axis, never quantizes."""
    if not (packing and packing.quantizes_activations) or isinstance(tokens, str):
        return False
    if experts and tokens * experts.chosen < MIN_TOKENS_PER_EXPERT * experts.count:
        return False
    return tokens >= MIN_TOKENS


def with_quantized_inputs(lowered: Lowered) -> Lowered:
    """Make a subgraph's matmuls run as they would in a large step, whatever its size."""
    steps = []
    for step in lowered.steps:
        if isinstance(step, Call) and isinstance(matmul := step.operation, Matmul):
            is_w8a8 = bool(matmul.packing and matmul.packing.quantizes_activations)
            step = Call(matmul._replace(quantizes_input=is_w8a8), step.tensors)
        steps.append(step)
    return Lowered(steps, lowered.work)
