"""Mixtral: Mistral with experts."""

from dataclasses import replace

from trtgen.models.families import llama, mistral, qwen3_moe
from trtgen.models.family import Config, experts_of, in_layer, stack_experts
from trtgen.models.spec import Spec

EXPERTS = in_layer(
    {
        "router": ["block_sparse_moe.gate"],
        "experts_gate_up": ["block_sparse_moe.experts.*.w1", "block_sparse_moe.experts.*.w3"],
        "experts_down": ["block_sparse_moe.experts.*.w2"],
    }
)


def describe(config: Config) -> Spec:
    experts = experts_of(config, intermediate=config.intermediate_size)
    return replace(mistral.describe(config), intermediate=0, sparse=True, experts=experts)


FAMILY = replace(
    llama.FAMILY,
    architectures=("MixtralForCausalLM", "MixtralModel"),
    describe=describe,
    arrange=stack_experts,
    modules={**llama.FAMILY.modules, **EXPERTS},
    other_layouts=(qwen3_moe.FUSED, qwen3_moe.EXPERTS),
)
