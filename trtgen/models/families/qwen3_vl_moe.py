"""The text model of Qwen3-VL with experts."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trtgen.models.config import ModelConfig
from trtgen.models.families import qwen3_moe, qwen3_vl
from trtgen.models.family import HfConfig, stack_experts


def describe(hf_config: HfConfig) -> ModelConfig:
    dense = qwen3_vl.describe(hf_config)
    return qwen3_moe.with_experts(dense, hf_config.text_config, renormalized=True)


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Reorder the experts into our layout.

    The published checkpoints hold the experts as [experts, in, out].

    Only the shape tells that layout from [experts, out, in], in transformers too.
    """
    if tensor.ndim == 3 and config.experts:
        num_inputs = config.hidden if "gate_up" in name else config.experts.intermediate
        if tensor.shape[2] != num_inputs:
            tensor = tensor.swapaxes(1, 2)
    return stack_experts(name, tensor, config)


FAMILY = replace(
    qwen3_vl.FAMILY,
    architectures=("Qwen3VLMoeForConditionalGeneration", "Qwen3VLMoeModel"),
    describe=describe,
    arrange=arrange,
    modules=qwen3_moe.FAMILY.modules,
    other_layouts=qwen3_moe.FAMILY.other_layouts,
)
