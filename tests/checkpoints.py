"""Checkpoints for tests: tiny random ones, and small real ones."""

import json
import os
import re
from copy import deepcopy
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from trtgen.kernels.compile import Target

H100 = Target("Some H100", 90, 132, 227 * 1024)  # to compile for
VOCABULARY = 211
GPT2 = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 600}
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
SIZES["max_position_embeddings"] = 600
LLAMA = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2}
SLIDING = LLAMA | {"sliding_window": 20}
GEMMA = SLIDING | {"head_dim": 24, "query_pre_attn_scalar": 9}
GEMMA["layer_types"] = ["sliding_attention", "full_attention"]
CONFIGS = {
    "gpt2": GPT2,
    "gpt_bigcode": GPT2,
    "llama": LLAMA,
    "mistral": SLIDING | {"head_dim": 8},
    "qwen2": SLIDING | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": LLAMA | {"head_dim": 24},
    "phi3": SLIDING | {"partial_rotary_factor": 0.75},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 81},  # its norms double queries and keys
    "gpt_neox": SIZES | {"intermediate_size": 96},
    "opt": SIZES | {"ffn_dim": 96},
    "starcoder2": SLIDING,
}
# These have the graphs and kernels of the families above, so only test_families.py runs them.
GPTJ = GPT2 | {"rotary_dim": 12}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 12.0, "mscale": 1.0}
MINISTRAL_ROPE |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 50}
MINISTRAL_ROPE["llama_4_scaling_beta"] = 0.3
GRANITE = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 10}
DERIVED_CONFIGS = {
    "smollm3": LLAMA | {"no_rope_layer_interval": 2},
    "granite": LLAMA | GRANITE | {"attention_multiplier": 0.1, "tie_word_embeddings": True},
    "ministral3": LLAMA | {"head_dim": 24, "rope_parameters": MINISTRAL_ROPE},
    "ministral": SLIDING | {"head_dim": 8, "layer_types": GEMMA["layer_types"]},
    "phi": SIZES | {"intermediate_size": 96},
    "gptj": GPTJ,
    "codegen": GPTJ | {"n_head": 8, "rotary_dim": 6},  # two heads in each part of its matrix
}
# These have experts, recurrent layers or other maths of their own.
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
HYBRID = LLAMA | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16}
HYBRID |= {"linear_num_value_heads": 4, "linear_value_head_dim": 32}
OLMO3 = SLIDING | {"layer_types": GEMMA["layer_types"]}
OLMO3["rope_scaling"] = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 75}
GEMMA4 = SLIDING | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": GEMMA["layer_types"] * 2}
GEMMA4_UNIFIED = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
SPECIAL_CONFIGS = {
    "qwen3_moe": LLAMA | EXPERTS | {"head_dim": 24, "norm_topk_prob": True},
    "mixtral": LLAMA | LOCAL_EXPERTS,
    "gpt_oss": SLIDING | LOCAL_EXPERTS | {"head_dim": 24},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 48},
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_unified_text": GEMMA4_UNIFIED | {"num_kv_shared_layers": 2},
    "olmo2": LLAMA,
    "olmo3": OLMO3,
}

DISTILGPT2 = "distilbert/distilgpt2"
ABC, ABC_NEXT = "A B C D", " E F G H I J"
NUM, NUM_NEXT = "1, 2, 3, 4,", " 5, 6, 7, 8,"
HI, HI_NEXT = [{"role": "user", "content": "Hi"}], "Hello! How can I help you today?"


def real(hub_id):
    """The hub id, or its copy under $TRTGEN_TEST_MODELS, for machines that are offline."""
    folder = os.environ.get("TRTGEN_TEST_MODELS")
    return str(Path(folder, hub_id.split("/")[1])) if folder else hub_id


def gpt2_for(device):
    """The smaller model gives the same texts, and saves the CPU's time."""
    return DISTILGPT2 if device == "cpu" else "openai-community/gpt2"


def tiny_model(family, seed=0, std=0.15, **overrides):
    """Every weight is random and large enough to matter, also the biases and norms."""
    torch.manual_seed(seed)
    fields = {"vocab_size": VOCABULARY, "bos_token_id": 1, "pad_token_id": 0, "eos_token_id": None}
    fields |= (CONFIGS | DERIVED_CONFIGS | SPECIAL_CONFIGS)[family] | overrides
    config = AutoConfig.for_model(family, **deepcopy(fields))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        parameter.data.normal_(1 if is_gain else 0, std)
        if name.endswith(("sinks", "gate_up_proj_bias")):  # so that some values reach the clamp
            parameter.data *= 4 / std
        elif name.endswith("dt_bias"):  # some heads forget at once, and some hardly at all
            parameter.data += torch.linspace(-6, 1, len(parameter))
        elif name.endswith("k_norm.weight") and "gemma4" in family:  # nothing else scales scores
            parameter.data *= len(parameter) ** -0.5
        elif name.endswith("norm.weight") and "qwen3_5" in family and "linear_attn" not in name:
            parameter.data -= 1  # their gain is one more
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def with_tokenizer(folder, first_word="a"):
    words = {word: n for n, word in enumerate([first_word, *map(str, range(99))])}
    tokenizer = Tokenizer(models.WordLevel(words, first_word))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def rename_shards(folder, template):
    index = folder / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    names = {old: template.format(n) for n, old in enumerate(sorted(set(files.values())))}
    for old, new in names.items():
        os.renames(folder / old, folder / new)
    edit_json(index, weight_map={tensor: names[file] for tensor, file in files.items()})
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


def with_permuted_axes(arrays):
    """Yield each name with each other order of its array's axes. Later layers are left out."""
    for name, array in arrays.items():
        if not re.search(r"\.[1-9]\d*\.", name):
            for shape in sorted(set(permutations(array.shape)) - {array.shape}):
                yield name, array.reshape(shape)
