"""Llama, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from typing import Any

from trtgen.models.config import ModelConfig, Rope
from trtgen.models.family import Family, HfConfig, activation, refuse, usual_fields
from trtgen.models.rope import read_rope


def like_llama(
    hf_config: HfConfig, rope: Rope, act: str = "hidden_act", **differences: Any
) -> ModelConfig:
    """Describe a Llama-like model. `differences` override fields; `act` names a config field."""
    bias = getattr(hf_config, "attention_bias", False)
    fields = usual_fields(hf_config)
    fields.update({"qkv_bias": bias, "out_bias": bias}, **differences)
    if "intermediate" not in fields:
        fields["intermediate"] = hf_config.intermediate_size
    return ModelConfig(
        norm="rms",
        norm_epsilon=hf_config.rms_norm_eps,
        rope=rope,
        activation=activation(hf_config, act),
        gated=True,
        **fields,
    )


def describe(hf_config: HfConfig) -> ModelConfig:
    refuse(hf_config, "sliding_window", "attention_chunk_size", "rope_interleaved")
    return like_llama(hf_config, read_rope(hf_config), mlp_bias=hf_config.mlp_bias)


FAMILY = Family(
    architectures=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    describe=describe,
    prefixes=("model.",),
    modules={
        "embedding": ["embed_tokens"],
        "layers.{}.attention_norm": ["layers.{}.input_layernorm"],
        "layers.{}.qkv": [f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
        "layers.{}.out": ["layers.{}.self_attn.o_proj"],
        "layers.{}.mlp_norm": ["layers.{}.post_attention_layernorm"],
        "layers.{}.gate": ["layers.{}.mlp.gate_proj"],
        "layers.{}.up": ["layers.{}.mlp.up_proj"],
        "layers.{}.down": ["layers.{}.mlp.down_proj"],
        "final_norm": ["norm"],
        "head": ["lm_head"],
    },
)
