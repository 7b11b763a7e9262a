"""Gemma 4 12B: Gemma 4 without per-layer embeddings and without experts.

Of a checkpoint that also takes images or sound, this is the text model.
"""

from dataclasses import replace

from trtgen.models.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    architectures=(
        *("Gemma4UnifiedForCausalLM", "Gemma4UnifiedTextModel"),
        *("Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedModel"),
    ),
    other_modules=("vision_embedder", "embed_vision", "embed_audio"),
)
