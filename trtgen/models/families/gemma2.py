"""Gemma 2: norms before and after each branch, soft-capping, and some sliding-window layers."""

from dataclasses import replace
from typing import Any

from trtgen.models.config import ModelConfig, Rope
from trtgen.models.families import llama
from trtgen.models.family import HfConfig, refuse, sliding_fields
from trtgen.models.rope import read_rope


def like_gemma(hf_config: HfConfig, rope: Rope, **differences: Any) -> ModelConfig:
    refuse(hf_config, "use_bidirectional_attention")
    return llama.like_llama(
        hf_config,
        rope,
        act="hidden_activation",
        block="sandwich",
        norm_gain="one_plus_weight",
        embedding_scale=hf_config.hidden_size**0.5,
        attention_scales=[hf_config.query_pre_attn_scalar**-0.5] * hf_config.num_hidden_layers,
        logit_cap=hf_config.final_logit_softcapping,
        **sliding_fields(hf_config),
        **differences,
    )


def describe(hf_config: HfConfig) -> ModelConfig:
    return like_gemma(
        hf_config, read_rope(hf_config), attention_cap=hf_config.attn_logit_softcapping
    )


FAMILY = replace(
    llama.FAMILY,
    architectures=("Gemma2ForCausalLM", "Gemma2Model"),
    describe=describe,
    dtype="bfloat16",  # Nothing bounds a branch's output, as a norm follows it.
    modules={
        **llama.FAMILY.modules,
        "layers.{}.attention_output_norm": ["layers.{}.post_attention_layernorm"],
        "layers.{}.mlp_norm": ["layers.{}.pre_feedforward_layernorm"],
        "layers.{}.mlp_output_norm": ["layers.{}.post_feedforward_layernorm"],
    },
)
