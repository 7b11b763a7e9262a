"""gpt-oss: MoE with biases and a clamped SwiGLU, attention sinks, some sliding-window layers."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama, qwen3_moe
from trtgen.models.family import (
    HfConfig,
    experts_of,
    in_layer,
    require,
    require_shape,
    sliding_fields,
    unsupported,
)
from trtgen.models.rope import read_rope

LAYER_MODULES = in_layer(
    {
        "sinks.weight": ["self_attn.sinks"],
        "router": ["mlp.router"],
        "experts_gate_up.bias": ["mlp.experts.gate_up_proj_bias"],
        "experts_down.bias": ["mlp.experts.down_proj_bias"],
    }
)
PER_EXPERT = in_layer(
    {
        "experts_gate_up": ["mlp.experts.gate_up_projs.*"],
        "experts_down": ["mlp.experts.down_projs.*"],
    }
)


def describe(hf_config: HfConfig) -> ModelConfig:
    require(hf_config, "swiglu_alpha", 1.702)
    limit = getattr(hf_config, "swiglu_limit", 7.0)
    if not limit:
        raise unsupported("swiglu_limit", limit)
    experts = experts_of(
        hf_config, intermediate=hf_config.intermediate_size, bias=True, limit=limit
    )
    config = llama.like_llama(
        hf_config, read_rope(hf_config), sinks=True, **sliding_fields(hf_config)
    )
    return replace(config, activation="quick_gelu", intermediate=0, sparse=True, experts=experts)


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Reorder the experts into our layout.

    Fused experts are stored as [experts, in, out], with gate and up interleaved.
    """
    if ".experts_" not in name or not config.experts:
        return tensor
    if tensor.ndim == 3:
        require_shape(tensor, config.experts.count, None, None)
        tensor = tensor.swapaxes(1, 2)
    elif tensor.ndim == 2 and name.endswith(".bias"):
        require_shape(tensor, config.experts.count, None)
    row = tensor.shape[-1:] if name.endswith(".weight") else ()
    if "gate_up" in name:
        tensor = tensor.reshape(config.experts.count, -1, 2, *row).swapaxes(1, 2)
    return tensor.reshape(-1, *row)


FAMILY = replace(
    llama.FAMILY,
    architectures=("GptOssForCausalLM", "GptOssModel"),
    describe=describe,
    arrange=arrange,
    dtype="bfloat16",  # The model was trained in BF16, and FP16 is untested with real weights.
    modules={**llama.FAMILY.modules, **qwen3_moe.FUSED, **LAYER_MODULES},
    other_layouts=(PER_EXPERT,),
)
