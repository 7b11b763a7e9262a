"""The text model of Qwen3-VL, which is Qwen3. models/encoders/ describes its vision encoder."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import gemma3, llama, qwen3
from trtgen.models.family import HfConfig
from trtgen.models.rope import read_rope


def describe(hf_config: HfConfig) -> ModelConfig:
    text = hf_config.text_config
    return llama.like_llama(text, read_rope(text), qk_norm=True, tied=hf_config.tie_word_embeddings)


FAMILY = replace(
    qwen3.FAMILY,
    architectures=("Qwen3VLForConditionalGeneration", "Qwen3VLModel"),
    describe=describe,
    dtype="bfloat16",  # The model was trained in BF16, and FP16 is untested with real weights.
    prefixes=gemma3.FAMILY.prefixes,
    other_modules=("visual",),
)
