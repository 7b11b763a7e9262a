"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from dataclasses import replace

from trtgen.models.families import llama
from trtgen.models.family import Config, sliding_fields
from trtgen.models.rope import read_rope
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    return llama.like_llama(
        config, read_rope(config), qkv_bias=True, out_bias=False, **sliding_fields(config)
    )


FAMILY = replace(llama.FAMILY, architectures=("Qwen2ForCausalLM", "Qwen2Model"), describe=describe)
