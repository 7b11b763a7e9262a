"""StarCoder2: Llama's attention with a sliding window, and GPT-2's norms and MLP."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama
from trtgen.models.family import HfConfig, activation, sliding_fields, usual_fields
from trtgen.models.rope import read_rope


def describe(hf_config: HfConfig) -> ModelConfig:
    return ModelConfig(
        **usual_fields(hf_config),
        **sliding_fields(hf_config),
        norm="layer",
        norm_epsilon=hf_config.norm_epsilon,
        qkv_bias=hf_config.use_bias,
        out_bias=hf_config.use_bias,
        rope=read_rope(hf_config),
        intermediate=hf_config.intermediate_size,
        activation=activation(hf_config, "hidden_act"),
        mlp_bias=hf_config.use_bias,
    )


FAMILY = replace(
    llama.FAMILY,
    architectures=("Starcoder2ForCausalLM", "Starcoder2Model"),
    describe=describe,
    modules={
        **llama.FAMILY.modules,
        "layers.{}.up": ["layers.{}.mlp.c_fc"],
        "layers.{}.down": ["layers.{}.mlp.c_proj"],
    },
)
