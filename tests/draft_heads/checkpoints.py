"""Tiny targets and draft heads in each published format.

Every weight is drawn from a seed of its own name, so they stay those of `expected.npz`.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from tests.checkpoints import VOCABULARY, edit_json, save, tiny_model

HIDDEN, HEAD_DIM, DRAFT_VOCABULARY = 64, 16, 70
NUM_DRAFTS = 3
# Every LM head prefers these tokens, so that a random head is often right and often wrong.
LIKELY_TOKENS = [30, 90]

LAYER = {"hidden_size": HIDDEN, "intermediate_size": 96, "vocab_size": VOCABULARY}
LAYER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD_DIM}
LAYER |= {"max_position_embeddings": 600, "rope_theta": 5000.0, "rms_norm_eps": 1e-5}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
DFLASH_LAYERS = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2}
EAGLE_LAYER = LAYER | {"model_type": "llama", "num_hidden_layers": 1}
DFLASH = DFLASH_LAYERS | {"architectures": ["DFlashDraftModel"], "block_size": 4}
DFLASH["num_target_layers"] = 8
SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 5}
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 9.0}


def speculators(method, layer, **fields):
    proposal = {"proposal_type": "greedy", "speculative_tokens": NUM_DRAFTS}
    settings = {"algorithm": method, "default_proposal_method": "greedy"}
    settings["proposal_methods"] = [proposal]
    settings["verifier"] = {"name_or_path": "target", "architectures": ["LlamaForCausalLM"]}
    return {
        "speculators_model_type": method,
        "speculators_config": settings,
        "transformer_layer_config": layer,
        **fields,
    }


HEADS = {
    "dflash": DFLASH | {"dflash_config": {"mask_token_id": 200}},
    "dflash-sliding": DFLASH
    | SLIDING
    | {"sliding_window": 70, "attention_bias": True}
    | {"dflash_config": {"mask_token_id": 200, "target_layer_ids": [0, 2, 7]} | SCALES},
    "dflash2": DFLASH
    | {"architectures": ["DFlash2DraftModel"]}
    | {"dflash_config": {"mask_token_id": 200, "target_layer_ids": [1, 3]} | SECOND},
    "speculators-dflash": speculators(
        "dflash",
        DFLASH_LAYERS | {"model_type": "llama"},
        block_size=4,
        mask_token_id=200,
        aux_hidden_state_layer_ids=[2, 8],
        draft_vocab_size=DRAFT_VOCABULARY,
    ),
    "speculators-dflash2": speculators(
        "dflash2",
        DFLASH_LAYERS,
        block_size=4,
        mask_token_id=200,
        aux_hidden_state_layer_ids=[1, 4],
        draft_vocab_size=VOCABULARY,
        **SECOND | {"conv_kernel_size": 3},
    ),
    "eagle3": EAGLE_LAYER
    | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": DRAFT_VOCABULARY},
    "speculators-eagle3": speculators(
        "eagle3",
        EAGLE_LAYER,
        draft_vocab_size=DRAFT_VOCABULARY,
        norm_before_residual=True,
        norm_before_fc=True,
        eagle_aux_hidden_state_layer_ids=[1, 3, 5],
    ),
    "speculators-eagle3.1": speculators(
        "eagle3",
        EAGLE_LAYER | {"model_type": "qwen3"},
        draft_vocab_size=VOCABULARY,
        fc_norm=True,
        norm_output=True,
        eagle_aux_hidden_state_layer_ids=[2, 4],
    ),
}
MTP_FAMILIES = {"mtp": "qwen3_5_text", "mtp-moe": "qwen3_5_moe_text"}
CASES = [*HEADS, *MTP_FAMILIES]


def write_case(case, folder):
    """Write a target and a head. Return the target's folder, and the value of `speculate`."""
    if case in MTP_FAMILIES:
        return with_mtp_layer(write_target(folder / "target", MTP_FAMILIES[case])), "mtp"
    return write_target(folder / "target"), write_head(folder / "head", HEADS[case])


def write_target(folder, family="llama", **overrides):
    defaults = {"num_hidden_layers": 8, "tie_word_embeddings": False} if family == "llama" else {}
    model = tiny_model(family, **defaults | overrides)
    for name, parameter in model.named_parameters():
        adds_one = "qwen3_5" in family and "linear_attn" not in name
        parameter.data = torch.from_numpy(weight(f"target.{name}", parameter.shape, adds_one))
    return save(model, folder)


def with_mtp_layer(folder):
    tensors = load_file(folder / "model.safetensors")
    shapes = {"mtp.fc.weight": (HIDDEN, 2 * HIDDEN)}
    for norm in "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding":
        shapes[f"mtp.{norm}.weight"] = (HIDDEN,)
    for name, tensor in tensors.items():
        if ".layers.1." in name:  # It has full attention.
            shapes["mtp.layers.0." + name.split(".layers.1.")[1]] = tensor.shape
    tensors |= {name: weight(name, shape, adds_one=True) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return folder


def write_head(folder: Path, config, **more_tensors):
    is_eagle = "eagle3" in str(config.get("speculators_model_type")) or "block_size" not in config
    shapes = _eagle_shapes(config) if is_eagle else _dflash_shapes(config)
    tensors = {name: weight(name, shape) for name, shape in shapes.items()}
    if (size := config.get("draft_vocab_size", VOCABULARY)) != VOCABULARY:
        ids = 3 * np.arange(size) + (np.arange(size) % 4 == 3)
        tensors["lm_head.weight"] = weight("lm_head.weight", (VOCABULARY, HIDDEN))[ids]
        tensors["d2t"] = ids - np.arange(size)
        tensors["t2d"] = np.isin(np.arange(VOCABULARY), ids)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | more_tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def weight(name, shape, adds_one=False):
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.15, tuple(shape))
    if "norm" in name and not adds_one:
        values += 1
    elif name.endswith("base_kernel"):
        values[:, 0] += 1
    elif name.endswith("_codebook"):
        values *= 6
    elif name.endswith("lm_head.weight"):  # One of the two is mostly far above zero.
        values[LIKELY_TOKENS] = 12 * (values[LIKELY_TOKENS] - values[LIKELY_TOKENS].mean(axis=0))
    return values.astype(np.float32)


def _dflash_shapes(config):
    layers = config.get("transformer_layer_config", config)
    options = config | config.get("dflash_config", {})
    target_layers = options.get("target_layer_ids") or options.get("aux_hidden_state_layer_ids")
    num_states = len(target_layers) if target_layers else layers["num_hidden_layers"]
    shapes = {"fc.weight": (HIDDEN, num_states * HIDDEN)}
    shapes |= dict.fromkeys(["norm.weight", "hidden_norm.weight"], (HIDDEN,))
    for index in range(layers["num_hidden_layers"]):
        own = _layer_shapes(HIDDEN, qk_norm=True, bias=layers.get("attention_bias"))
        if num_taps := options.get("conv_kernel_size"):
            for module in "attention_conv", "mlp_conv":
                own[f"{module}.base_kernel"] = (2, num_taps, HIDDEN)
                own[f"{module}.kernel_projection.weight"] = (2 * num_taps * 4, HIDDEN)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    if rank := options.get("selector_rank"):
        shapes["candidate_selector.hidden_projection.weight"] = (rank, HIDDEN)
        shapes["candidate_selector.predecessor_codebook"] = (VOCABULARY, rank)
        shapes["candidate_selector.successor_codebook"] = (VOCABULARY, rank)
    return shapes


def _eagle_shapes(config):
    layer = config.get("transformer_layer_config", config)
    num_states = len(config.get("eagle_aux_hidden_state_layer_ids", range(3)))
    own = _layer_shapes(2 * HIDDEN, qk_norm=layer["model_type"] == "qwen3")
    own["hidden_norm.weight"] = (HIDDEN,)
    prefix = "midlayer" if layer is config else "layers.0"
    shapes = {f"{prefix}.{name}": shape for name, shape in own.items()}
    shapes |= {"fc.weight": (HIDDEN, num_states * HIDDEN), "norm.weight": (HIDDEN,)}
    shapes["lm_head.weight"] = (VOCABULARY, HIDDEN)
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (num_states * HIDDEN,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (HIDDEN,) for index in range(num_states)}
        shapes["embed_tokens.weight"] = (VOCABULARY, HIDDEN)  # It differs from the target's.
    return shapes


def _layer_shapes(input_width, qk_norm, bias=False):
    shapes = dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (HIDDEN,))
    matrices = {"self_attn.q": (4 * HEAD_DIM, input_width), "self_attn.o": (HIDDEN, 4 * HEAD_DIM)}
    matrices |= dict.fromkeys(["self_attn.k", "self_attn.v"], (2 * HEAD_DIM, input_width))
    if bias:
        shapes |= {f"{name}_proj.bias": shape[:1] for name, shape in matrices.items()}
    matrices |= {"mlp.gate": (96, HIDDEN), "mlp.up": (96, HIDDEN), "mlp.down": (HIDDEN, 96)}
    shapes |= {f"{name}_proj.weight": shape for name, shape in matrices.items()}
    if qk_norm:
        shapes |= {f"self_attn.{part}_norm.weight": (HEAD_DIM,) for part in "qk"}
    return shapes
