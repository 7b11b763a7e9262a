"""The text model of a Mistral that also takes images, such as Ministral 3 and Mistral Small 3.1."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import gemma3, llama, ministral3, mistral
from trtgen.models.family import HfConfig, unsupported

TEXT_MODELS = {"mistral": mistral.describe, "ministral3": ministral3.describe}


def describe(hf_config: HfConfig) -> ModelConfig:
    text = hf_config.text_config
    if text.model_type not in TEXT_MODELS:
        raise unsupported("text_config.model_type", text.model_type)
    if getattr(text, "is_causal", None) is False:
        raise unsupported("text_config.is_causal", False)
    return replace(TEXT_MODELS[text.model_type](text), tied=hf_config.tie_word_embeddings)


FAMILY = replace(
    llama.FAMILY,
    architectures=("Mistral3ForConditionalGeneration",),
    describe=describe,
    prefixes=gemma3.FAMILY.prefixes,
    other_modules=gemma3.FAMILY.other_modules,
)
