"""Phi-3 and Phi-4: Llama with fused matrices, a sliding window and partial RoPE."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama
from trtgen.models.family import HfConfig, refuse, sliding_fields
from trtgen.models.rope import read_rope


def describe(hf_config: HfConfig) -> ModelConfig:
    refuse(hf_config, "attention_bias")
    return llama.like_llama(
        hf_config, read_rope(hf_config, partial=True), **sliding_fields(hf_config)
    )


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Split `gate_up_proj` into its halves."""
    if ".gate." in name:
        return tensor[: config.intermediate]
    return tensor[config.intermediate :] if ".up." in name else tensor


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
