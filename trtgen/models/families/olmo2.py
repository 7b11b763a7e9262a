"""OLMo 2: a norm after each branch and none before, and QK-norm across all heads."""

from dataclasses import replace
from typing import Any

from trtgen.models.config import ModelConfig, Rope
from trtgen.models.families import gemma3, llama
from trtgen.models.family import HfConfig, refuse
from trtgen.models.rope import read_rope


def like_olmo(hf_config: HfConfig, rope: Rope, **differences: Any) -> ModelConfig:
    refuse(hf_config, "clip_qkv")
    return llama.like_llama(
        hf_config, rope, block="output_norm", qk_norm=True, qk_norm_across_heads=True, **differences
    )


FAMILY = replace(
    llama.FAMILY,
    architectures=("Olmo2ForCausalLM", "Olmo2Model"),
    describe=lambda hf_config: like_olmo(hf_config, read_rope(hf_config)),
    dtype="bfloat16",  # Nothing bounds a branch's input or its output.
    modules=gemma3.FAMILY.modules,
)
