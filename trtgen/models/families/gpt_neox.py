"""GPT-NeoX and Pythia: attention in parallel with the MLP, and partial RoPE."""

from trtgen.models.config import ModelConfig
from trtgen.models.family import Family, HfConfig, activation, split_heads, usual_fields
from trtgen.models.rope import read_rope


def describe(hf_config: HfConfig) -> ModelConfig:
    return ModelConfig(
        **usual_fields(hf_config),
        block="parallel" if hf_config.use_parallel_residual else "pre_norm",
        norm="layer",
        norm_epsilon=hf_config.layer_norm_eps,
        qkv_bias=hf_config.attention_bias,
        out_bias=hf_config.attention_bias,
        rope=read_rope(hf_config, partial=True),
        intermediate=hf_config.intermediate_size,
        activation=activation(hf_config, "hidden_act"),
        mlp_bias=True,
    )


FAMILY = Family(
    architectures=("GPTNeoXForCausalLM", "GPTNeoXModel"),
    describe=describe,
    arrange=split_heads,
    dtype="float32",  # Pythia's attention scores pass 100,000, and their last digits matter.
    prefixes=("gpt_neox.",),
    modules={
        "embedding": ["embed_in"],
        "layers.{}.attention_norm": ["layers.{}.input_layernorm"],
        "layers.{}.qkv": ["layers.{}.attention.query_key_value"],
        "layers.{}.out": ["layers.{}.attention.dense"],
        "layers.{}.mlp_norm": ["layers.{}.post_attention_layernorm"],
        "layers.{}.up": ["layers.{}.mlp.dense_h_to_4h"],
        "layers.{}.down": ["layers.{}.mlp.dense_4h_to_h"],
        "final_norm": ["final_layer_norm"],
        "head": ["embed_out"],
    },
)
