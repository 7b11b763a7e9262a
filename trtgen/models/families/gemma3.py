"""Gemma 3: Gemma 2 with QK-norm, and a RoPE of their own in the sliding-window layers.

Of a checkpoint that also takes images, this is the text model.
"""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import gemma2, qwen3
from trtgen.models.family import HfConfig, refuse
from trtgen.models.rope import read_ropes


def describe(hf_config: HfConfig) -> ModelConfig:
    text = hf_config.get_text_config()
    refuse(text, "attn_logit_softcapping")
    if text is not hf_config:
        refuse(text, "final_logit_softcapping")
    full, sliding = read_ropes(text)
    config = gemma2.like_gemma(text, full, sliding_rope=sliding, qk_norm=True)
    return replace(config, tied=hf_config.tie_word_embeddings)


FAMILY = replace(
    gemma2.FAMILY,
    architectures=("Gemma3ForCausalLM", "Gemma3TextModel", "Gemma3ForConditionalGeneration"),
    describe=describe,
    prefixes=("model.", "language_model.", "language_model.model.", "model.language_model."),
    modules={**gemma2.FAMILY.modules, **qwen3.QK_NORMS},
    other_modules=("vision_tower", "multi_modal_projector"),
)
