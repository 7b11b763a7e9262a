"""Ministral 3: Mistral, up to the length that it was first trained for.

From that position on, each query is scaled by a factor of its position, which no kernel does.
"""

from dataclasses import replace

from trtgen.models.families import llama, mistral
from trtgen.models.family import Config
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    spec, rope = mistral.describe(config), config.rope_parameters
    if not rope.get("llama_4_scaling_beta"):
        return spec
    trained = rope.get("original_max_position_embeddings", spec.max_positions)
    return replace(spec, max_positions=min(spec.max_positions, trained))


FAMILY = replace(
    llama.FAMILY, architectures=("Ministral3ForCausalLM", "Ministral3Model"), describe=describe
)
