"""Ministral 8B: Mistral, in which only some layers have the sliding window."""

from dataclasses import replace

from trtgen.models.families import mistral

# transformers also gives this model type to a Mistral whose config has `layer_types`.
FAMILY = replace(
    mistral.FAMILY,
    architectures=("MinistralForCausalLM", "MinistralModel", *mistral.FAMILY.architectures),
)
