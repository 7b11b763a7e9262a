"""Llama, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from typing import Any

from trtgen.models.family import Config, Family, activation, refuse, usual_fields
from trtgen.models.rope import read_rope
from trtgen.models.spec import Rope, Spec


def like_llama(config: Config, rope: Rope, act: str = "hidden_act", **differences: Any) -> Spec:
    bias = getattr(config, "attention_bias", False)
    fields = usual_fields(config)
    fields.update({"qkv_bias": bias, "out_bias": bias}, **differences)
    if "intermediate" not in fields:
        fields["intermediate"] = config.intermediate_size
    return Spec(
        norm="rms",
        norm_epsilon=config.rms_norm_eps,
        rope=rope,
        activation=activation(config, act),
        gated=True,
        **fields,
    )


def describe(config: Config) -> Spec:
    refuse(config, "sliding_window", "attention_chunk_size", "rope_interleaved")
    return like_llama(config, read_rope(config), mlp_bias=config.mlp_bias)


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
