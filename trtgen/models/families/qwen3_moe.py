"""Qwen3 with a mixture of experts (MoE), in all layers or in some."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import qwen3
from trtgen.models.family import (
    HfConfig,
    experts_of,
    in_layer,
    stack_experts,
    unsupported,
    with_layers,
)

EXPERTS = in_layer(
    {
        "router": ["mlp.gate"],
        "experts_gate_up": ["mlp.experts.*.gate_proj", "mlp.experts.*.up_proj"],
        "experts_down": ["mlp.experts.*.down_proj"],
    }
)
FUSED = in_layer(
    {
        "experts_gate_up.weight": ["mlp.experts.gate_up_proj"],
        "experts_down.weight": ["mlp.experts.down_proj"],
    }
)


def describe(hf_config: HfConfig) -> ModelConfig:
    config = qwen3.describe(hf_config)
    if config.sliding_window and len(config.sliding_layers) < config.layers:
        raise unsupported("layer_types", hf_config.layer_types)
    return with_experts(config, hf_config, renormalized=hf_config.norm_topk_prob)


def with_experts(config: ModelConfig, hf_config: HfConfig, renormalized: bool) -> ModelConfig:
    """Give a dense model experts, in the layers that `hf_config` names."""
    step = hf_config.decoder_sparse_step
    if step < 1:
        raise unsupported("decoder_sparse_step", step)
    sparse = [
        index not in hf_config.mlp_only_layers and (index + 1) % step == 0
        for index in range(config.layers)
    ]
    if not (hf_config.num_experts and any(sparse)):
        return config
    width = hf_config.moe_intermediate_size
    return with_layers(
        replace(
            config, experts=experts_of(hf_config, intermediate=width, renormalized=renormalized)
        ),
        sparse=sparse,
        intermediate=[0 if has_experts else config.intermediate for has_experts in sparse],
    )


FAMILY = replace(
    qwen3.FAMILY,
    architectures=("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
    describe=describe,
    arrange=stack_experts,
    modules={**qwen3.FAMILY.modules, **EXPERTS},
    other_layouts=(FUSED,),
)
