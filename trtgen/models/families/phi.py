"""Phi-1, Phi-1.5 and Phi-2: attention in parallel with the MLP, and an LM head with a bias."""

from trtgen.models.config import ModelConfig
from trtgen.models.family import Family, HfConfig, activation, refuse, usual_fields
from trtgen.models.head_bias import fold_head_bias, folded_names
from trtgen.models.rope import read_rope


def describe(hf_config: HfConfig) -> ModelConfig:
    refuse(hf_config, "tie_word_embeddings")  # The bias goes into the head's matrix.
    return ModelConfig(
        **usual_fields(hf_config),
        block="parallel",
        norm="layer",
        norm_epsilon=hf_config.layer_norm_eps,
        qk_norm=hf_config.qk_layernorm,
        qkv_bias=True,
        out_bias=True,
        rope=read_rope(hf_config, partial=True),
        intermediate=hf_config.intermediate_size,
        activation=activation(hf_config, "hidden_act"),
        mlp_bias=True,
    )


FAMILY = Family(
    architectures=("PhiForCausalLM",),
    describe=describe,
    fold=lambda stored, hf_config: fold_head_bias(stored, "final_layernorm", "lm_head"),
    folded=folded_names("final_layernorm", "lm_head"),
    prefixes=("model.",),
    modules={
        "embedding": ["embed_tokens"],
        "layers.{}.attention_norm": ["layers.{}.input_layernorm"],
        "layers.{}.qkv": [f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
        "layers.{}.query_norm": ["layers.{}.self_attn.q_layernorm"],
        "layers.{}.key_norm": ["layers.{}.self_attn.k_layernorm"],
        "layers.{}.out": ["layers.{}.self_attn.dense"],
        "layers.{}.mlp_norm": ["layers.{}.input_layernorm"],
        "layers.{}.up": ["layers.{}.mlp.fc1"],
        "layers.{}.down": ["layers.{}.mlp.fc2"],
        "final_norm": ["final_layernorm"],
        "head": ["lm_head"],
    },
)
