"""Mixtral: Mistral with a mixture of experts (MoE)."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama, mistral, qwen3_moe
from trtgen.models.family import HfConfig, experts_of, in_layer, stack_experts

EXPERTS = in_layer(
    {
        "router": ["block_sparse_moe.gate"],
        "experts_gate_up": ["block_sparse_moe.experts.*.w1", "block_sparse_moe.experts.*.w3"],
        "experts_down": ["block_sparse_moe.experts.*.w2"],
    }
)


def describe(hf_config: HfConfig) -> ModelConfig:
    experts = experts_of(hf_config, intermediate=hf_config.intermediate_size)
    return replace(mistral.describe(hf_config), intermediate=0, sparse=True, experts=experts)


FAMILY = replace(
    llama.FAMILY,
    architectures=("MixtralForCausalLM", "MixtralModel"),
    describe=describe,
    arrange=stack_experts,
    modules={**llama.FAMILY.modules, **EXPERTS},
    other_layouts=(qwen3_moe.FUSED, qwen3_moe.EXPERTS),
)
