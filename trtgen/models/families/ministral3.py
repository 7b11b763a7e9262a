"""Ministral 3: Mistral, with queries that are scaled up past the original context length."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama, mistral
from trtgen.models.family import HfConfig


def describe(hf_config: HfConfig) -> ModelConfig:
    config = mistral.describe(hf_config)
    rope = hf_config.rope_parameters
    growth = rope.get("llama_4_scaling_beta")
    trained = rope.get("original_max_position_embeddings", config.max_positions)
    return replace(config, query_growth=growth, query_period=trained) if growth else config


FAMILY = replace(
    llama.FAMILY, architectures=("Ministral3ForCausalLM", "Ministral3Model"), describe=describe
)
