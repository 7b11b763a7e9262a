"""StarCoder2: Llama's attention with a sliding window, and GPT-2's norms and MLP."""

from dataclasses import replace

from trtgen.models.families import llama
from trtgen.models.family import Config, activation, sliding_fields, usual_fields
from trtgen.models.rope import read_rope
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    return Spec(
        **usual_fields(config),
        **sliding_fields(config),
        norm="layer",
        norm_epsilon=config.norm_epsilon,
        qkv_bias=config.use_bias,
        out_bias=config.use_bias,
        rope=read_rope(config),
        intermediate=config.intermediate_size,
        activation=activation(config, "hidden_act"),
        mlp_bias=config.use_bias,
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
