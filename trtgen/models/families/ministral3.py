"""Ministral 3: Mistral, with queries that grow past the length that it was first trained for."""

from dataclasses import replace

from trtgen.models.families import llama, mistral
from trtgen.models.family import Config
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    spec, rope = mistral.describe(config), config.rope_parameters
    growth = rope.get("llama_4_scaling_beta")
    trained = rope.get("original_max_position_embeddings", spec.max_positions)
    return replace(spec, query_growth=growth, query_period=trained) if growth else spec


FAMILY = replace(
    llama.FAMILY, architectures=("Ministral3ForCausalLM", "Ministral3Model"), describe=describe
)
