"""Checkpoints for tests: tiny random ones, and small real ones."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 211
GPT2 = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 600}
CONFIGS = {
    "gpt2": GPT2,
    "gpt_bigcode": GPT2,
    "llama": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": 600,
    },
}

ABC, ABC_NEXT = "A B C D", " E F G H I J"
NUM, NUM_NEXT = "1, 2, 3, 4,", " 5, 6, 7, 8,"
HI, HI_NEXT = [{"role": "user", "content": "Hi"}], "Hello! How can I help you today?"


def real(hub_id):
    """The hub id, or its copy under $TRTGEN_TEST_MODELS, for machines that are offline."""
    folder = os.environ.get("TRTGEN_TEST_MODELS")
    return str(Path(folder, hub_id.split("/")[1])) if folder else hub_id


def tiny_model(family, seed=0, std=0.15, **overrides):
    """Every weight is random and large enough to matter, also the biases and norms."""
    torch.manual_seed(seed)
    fields = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(family, **fields | CONFIGS[family] | overrides)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(1 if is_gain else 0, std)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].numpy()


def assert_greedy(model, prompt, new):
    """Each of `new` is the best token of a fresh pass in transformers, up to FP32 rounding."""
    logits = logits_of(model, prompt + new)[len(prompt) - 1 : -1]
    assert new
    np.testing.assert_allclose(logits[np.arange(len(new)), new], logits.max(axis=1), atol=1e-3)
