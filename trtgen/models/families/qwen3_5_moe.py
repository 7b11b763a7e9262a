"""Qwen3.5 with a mixture of experts (MoE), and a gated shared expert."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trtgen.models.config import ModelConfig
from trtgen.models.families import qwen3_5, qwen3_moe
from trtgen.models.family import (
    HfConfig,
    experts_of,
    in_layer,
    refuse,
    require_shape,
    stack_experts,
)

SHARED = in_layer(
    {part: [f"mlp.shared_expert.{part}_proj"] for part in ("gate", "up", "down")}
    | {"shared_gate": ["mlp.shared_expert_gate"]}
)


def describe(hf_config: HfConfig) -> ModelConfig:
    text = hf_config.get_text_config()
    refuse(text, "mlp_only_layers")
    shared = text.shared_expert_intermediate_size
    experts = experts_of(text, intermediate=text.moe_intermediate_size, shared_gate=shared > 0)
    return qwen3_5.describe(hf_config, intermediate=shared, sparse=True, experts=experts)


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    if ".shared_gate." in name:
        require_shape(tensor, 1, None)
        return tensor.ravel()
    return stack_experts(name, qwen3_5.arrange(name, tensor, config), config)


FAMILY = replace(
    qwen3_5.FAMILY,
    architectures=(
        *("Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel"),
        *("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeModel"),
    ),
    describe=describe,
    arrange=arrange,
    modules={**qwen3_5.FAMILY.modules, **qwen3_moe.EXPERTS, **SHARED},
    other_layouts=(qwen3_moe.FUSED,),
)
