"""Qwen3: Llama with a norm over each head of the queries and keys."""

from dataclasses import replace

from trtgen.models.families import llama
from trtgen.models.family import Config, sliding_fields
from trtgen.models.rope import read_rope
from trtgen.models.spec import Spec

QK_NORMS = {
    "layers.{}.query_norm": ["layers.{}.self_attn.q_norm"],
    "layers.{}.key_norm": ["layers.{}.self_attn.k_norm"],
}


def describe(config: Config) -> Spec:
    return llama.like_llama(config, read_rope(config), qk_norm=True, **sliding_fields(config))


FAMILY = replace(
    llama.FAMILY,
    architectures=("Qwen3ForCausalLM", "Qwen3Model"),
    describe=describe,
    modules={**llama.FAMILY.modules, **QK_NORMS},
)
