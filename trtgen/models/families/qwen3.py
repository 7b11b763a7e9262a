"""Qwen3: Llama with QK-norm, a norm over each head of the queries and keys."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama
from trtgen.models.family import HfConfig, sliding_fields
from trtgen.models.rope import read_rope

QK_NORMS = {
    "layers.{}.query_norm": ["layers.{}.self_attn.q_norm"],
    "layers.{}.key_norm": ["layers.{}.self_attn.k_norm"],
}


def describe(hf_config: HfConfig) -> ModelConfig:
    return llama.like_llama(
        hf_config, read_rope(hf_config), qk_norm=True, **sliding_fields(hf_config)
    )


FAMILY = replace(
    llama.FAMILY,
    architectures=("Qwen3ForCausalLM", "Qwen3Model"),
    describe=describe,
    modules={**llama.FAMILY.modules, **QK_NORMS},
)
