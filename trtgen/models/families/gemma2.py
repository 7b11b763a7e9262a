"""Gemma 2: norms on both sides of each branch, capped scores and logits, some sliding layers."""

from dataclasses import replace
from typing import Any

from trtgen.models.families import llama
from trtgen.models.family import Config, refuse, sliding_fields
from trtgen.models.rope import read_rope
from trtgen.models.spec import Rope, Spec


def like_gemma(config: Config, rope: Rope, **differences: Any) -> Spec:
    refuse(config, "use_bidirectional_attention")
    return llama.like_llama(
        config,
        rope,
        act="hidden_activation",
        block="sandwich",
        norm_gain="one_plus_weight",
        embedding_scale=config.hidden_size**0.5,
        attention_scales=[config.query_pre_attn_scalar**-0.5] * config.num_hidden_layers,
        logit_cap=config.final_logit_softcapping,
        **sliding_fields(config),
        **differences,
    )


def describe(config: Config) -> Spec:
    return like_gemma(config, read_rope(config), attention_cap=config.attn_logit_softcapping)


FAMILY = replace(
    llama.FAMILY,
    architectures=("Gemma2ForCausalLM", "Gemma2Model"),
    describe=describe,
    dtype="bfloat16",  # nothing bounds a branch's output, as a norm follows it
    modules={
        **llama.FAMILY.modules,
        "layers.{}.attention_output_norm": ["layers.{}.post_attention_layernorm"],
        "layers.{}.mlp_norm": ["layers.{}.pre_feedforward_layernorm"],
        "layers.{}.mlp_output_norm": ["layers.{}.post_feedforward_layernorm"],
    },
)
