"""Phi-3 and Phi-4: Llama with fused matrices, a sliding window and partial rotation."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trtgen.models.families import llama
from trtgen.models.family import Config, refuse, sliding_fields
from trtgen.models.rope import read_rope
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    refuse(config, "attention_bias")
    return llama.like_llama(config, read_rope(config, partial=True), **sliding_fields(config))


def arrange(name: str, tensor: NDArray[Any], spec: Spec) -> NDArray[Any]:
    if ".gate." in name:
        return tensor[: spec.intermediate]
    return tensor[spec.intermediate :] if ".up." in name else tensor


FAMILY = replace(
    llama.FAMILY,
    architectures=("Phi3ForCausalLM", "Phi3Model"),
    describe=describe,
    arrange=arrange,
    modules={
        **llama.FAMILY.modules,
        "layers.{}.qkv": ["layers.{}.self_attn.qkv_proj"],
        "layers.{}.gate": ["layers.{}.mlp.gate_up_proj"],
        "layers.{}.up": ["layers.{}.mlp.gate_up_proj"],
    },
)
