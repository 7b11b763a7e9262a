"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama
from trtgen.models.family import HfConfig, sliding_fields
from trtgen.models.rope import read_rope


def describe(hf_config: HfConfig) -> ModelConfig:
    return llama.like_llama(
        hf_config, read_rope(hf_config), qkv_bias=False, out_bias=False, **sliding_fields(hf_config)
    )


FAMILY = replace(
    llama.FAMILY, architectures=("MistralForCausalLM", "MistralModel"), describe=describe
)
