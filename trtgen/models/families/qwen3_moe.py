"""Qwen3 with experts, in all layers or in some."""

from dataclasses import replace

from trtgen.models.families import qwen3
from trtgen.models.family import (
    Config,
    experts_of,
    in_layer,
    stack_experts,
    unsupported,
    with_layers,
)
from trtgen.models.spec import Spec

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


def describe(config: Config) -> Spec:
    spec, step = qwen3.describe(config), config.decoder_sparse_step
    if spec.sliding_window and len(spec.sliding_layers) < spec.layers:
        raise unsupported("layer_types", config.layer_types)
    if step < 1:
        raise unsupported("decoder_sparse_step", step)
    sparse = [n not in config.mlp_only_layers and (n + 1) % step == 0 for n in range(spec.layers)]
    if not (config.num_experts and any(sparse)):
        return spec
    width, renormalized = config.moe_intermediate_size, config.norm_topk_prob
    return with_layers(
        replace(spec, experts=experts_of(config, intermediate=width, renormalized=renormalized)),
        sparse=sparse,
        intermediate=[0 if has_experts else spec.intermediate for has_experts in sparse],
    )


FAMILY = replace(
    qwen3.FAMILY,
    architectures=("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
    describe=describe,
    arrange=stack_experts,
    modules={**qwen3.FAMILY.modules, **EXPERTS},
    other_layouts=(FUSED,),
)
