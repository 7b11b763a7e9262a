"""The text model of Idefics3 and SmolVLM, which is a Llama."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama
from trtgen.models.family import HfConfig, unsupported


def describe(hf_config: HfConfig) -> ModelConfig:
    text = hf_config.text_config
    if text.model_type != "llama":
        raise unsupported("text_config.model_type", text.model_type)
    return replace(llama.describe(text), tied=hf_config.tie_word_embeddings)


FAMILY = replace(
    llama.FAMILY,
    architectures=("Idefics3ForConditionalGeneration",),
    describe=describe,
    prefixes=("model.", "text_model.", "model.text_model."),
    other_modules=("vision_model", "connector"),
)
