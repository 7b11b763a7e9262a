"""Tiny models with random LoRA adapters. PEFT applies them without merging, as the reference."""

import warnings
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from tests.checkpoints import logits_of, save


class Tuned(NamedTuple):
    folder: Path
    model: torch.nn.Module


def dense_modules(model):
    """Name every linear layer that a served adapter can change."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and not name.endswith(("lm_head", "embed_out", "shared_expert_gate", "router.proj"))
    ]


def tuned(model, folder, seed=0, **settings):
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 4, "target_modules": dense_modules(model)} | settings
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        adapted = get_peft_model(deepcopy(model), LoraConfig(**settings)).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        return Tuned(save(adapted, folder), adapted)


def assert_greedy(model, prompt, tokens):
    """Each token must be the best one by the reference, apart from rounding."""
    logits = logits_of(model, [*prompt, *tokens])[len(prompt) - 1 : -1]
    assert (logits.max(axis=1) - logits[range(len(tokens)), tokens]).max() < 2e-3
