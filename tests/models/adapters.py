"""Making tiny LoRA adapters, and checking a checkpoint against the model that it stands for."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from tests.checkpoints import (
    logits_of,
    random_tokens,
    save,
)
from trtgen import Generator, build
from trtgen.diagnostics.original import load_original
from trtgen.models.source import locate_checkpoint

SMALL = {"dtype": "float32", "max_context": 32, "max_batch": 1}
TOKENS = random_tokens(20)


def adapt(model, tmp_path, beside=False, vocabulary=None, saving={}, **settings):  # noqa: B006
    """Save `model` and a trained adapter. Return the adapter's folder, and PEFT's model."""
    model.name_or_path = str(save(model, tmp_path / "base"))
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = LoraConfig(**{"r": 2, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    adapted = get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return save(adapted, tmp_path / ("base" if beside else "adapter"), **saving), adapted


def assert_runs_as(folder, model):
    expected = logits_of(model, TOKENS)
    with Generator(build(folder, **SMALL), "cpu") as generator:
        np.testing.assert_allclose(generator.logits(TOKENS), expected, atol=5e-4)
    original = load_original(locate_checkpoint(str(folder)))
    np.testing.assert_allclose(logits_of(original, TOKENS), expected, atol=5e-4)
