"""OLMo 2: a norm after each branch and none before, and one over all queries and over all keys."""

from dataclasses import replace
from typing import Any

from trtgen.models.families import gemma3, llama
from trtgen.models.family import Config, refuse
from trtgen.models.rope import read_rope
from trtgen.models.spec import Rope, Spec


def like_olmo(config: Config, rope: Rope, **differences: Any) -> Spec:
    refuse(config, "clip_qkv")
    return llama.like_llama(
        config, rope, block="output_norm", qk_norm=True, qk_norm_across_heads=True, **differences
    )


FAMILY = replace(
    llama.FAMILY,
    architectures=("Olmo2ForCausalLM", "Olmo2Model"),
    describe=lambda config: like_olmo(config, read_rope(config)),
    dtype="bfloat16",  # nothing bounds a branch's input or its output
    modules=gemma3.FAMILY.modules,
)
