"""Writing a draft head with random weights, in the format and shape in which its kind is published.

Such a head is never right, so it shows what a speculative step costs. An MTP layer is part of its
model's checkpoint: `write_random_checkpoint` writes one for a config with `mtp_num_hidden_layers`.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from harness import Row
from harness.random_tensors import write_tensors

KINDS = ("dflash", "dflash2", "eagle3")
DRAFT_VOCABULARY = 32000  # This is the vocabulary of an EAGLE-3 head.
# A head takes these from the config of its target.
SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"),
)

Shapes = Iterator[tuple[str, tuple[int, ...]]]


def write_random_head(kind: str, target: Row, folder: Path, **overrides: object) -> Path:
    """Write a head of one of the `KINDS` for the model whose config.json is `target`."""
    config = head_config(kind, target) | overrides
    dtype = "BF16" if config["dtype"] == "bfloat16" else "F16"
    tensors = [
        (name, shape, dtype, (1 if "norm" in name else 0, 0.02))
        for name, shape in tensor_shapes(kind, config)
    ]
    if kind == "eagle3":
        size = config["draft_vocab_size"]
        stride = config["vocab_size"] // size
        tensors.append(("d2t", (size,), "I64", tuple(n * (stride - 1) for n in range(size))))
    write_tensors(tensors, folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def head_config(kind: str, target: Row) -> Row:
    from transformers import AutoConfig

    text = json.loads(json.dumps(target.get("text_config", target)))  # transformers changes it
    model = AutoConfig.for_model(**text)
    config = {name: getattr(model, name) for name in SHARED_FIELDS if hasattr(model, name)}
    config["rope_theta"] = model.rope_parameters["rope_theta"]
    config["dtype"] = target.get("dtype", "float16")
    config.setdefault("head_dim", model.hidden_size // model.num_attention_heads)
    if kind == "eagle3":
        return config | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "draft_vocab_size": min(DRAFT_VOCABULARY, model.vocab_size),
        }

    last = max(model.num_hidden_layers - 3, 1)
    options = {
        "mask_token_id": model.vocab_size - 1,
        "target_layer_ids": [round(1 + n * (last - 1) / 4) for n in range(5)],
    }
    if kind == "dflash2":
        options |= {"conv_kernel_size": 2, "conv_group_size": 16}
        options |= {"selector_rank": 256, "selector_top_k": 16}
    return config | {
        "architectures": ["DFlash2DraftModel" if kind == "dflash2" else "DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 5,
        "head_dim": 128,
        "intermediate_size": 3 * model.hidden_size,
        "block_size": 16,
        "num_target_layers": model.num_hidden_layers,
        "dflash_config": options,
    }


def tensor_shapes(kind: str, config: Row) -> Shapes:
    hidden = config["hidden_size"]
    yield "norm.weight", (hidden,)
    if kind == "eagle3":
        yield "fc.weight", (hidden, 3 * hidden)
        yield "lm_head.weight", (config["draft_vocab_size"], hidden)
        yield "midlayer.hidden_norm.weight", (hidden,)
        yield from _layer_shapes("midlayer", config, input_width=2 * hidden)
        return

    options = config["dflash_config"]
    yield "fc.weight", (hidden, len(options["target_layer_ids"]) * hidden)
    yield "hidden_norm.weight", (hidden,)
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        yield from _layer_shapes(layer, config, input_width=hidden)
        yield f"{layer}.self_attn.q_norm.weight", (config["head_dim"],)
        yield f"{layer}.self_attn.k_norm.weight", (config["head_dim"],)
        if kind == "dflash2":
            yield from _convolution_shapes(layer, hidden, options)
    if kind == "dflash2":
        rank = options["selector_rank"]
        yield "candidate_selector.hidden_projection.weight", (rank, hidden)
        yield "candidate_selector.predecessor_codebook", (config["vocab_size"], rank)
        yield "candidate_selector.successor_codebook", (config["vocab_size"], rank)


def _layer_shapes(layer: str, config: Row, input_width: int) -> Shapes:
    hidden = config["hidden_size"]
    query_width = config["num_attention_heads"] * config["head_dim"]
    key_width = config["num_key_value_heads"] * config["head_dim"]
    yield f"{layer}.input_layernorm.weight", (hidden,)
    yield f"{layer}.self_attn.q_proj.weight", (query_width, input_width)
    yield f"{layer}.self_attn.k_proj.weight", (key_width, input_width)
    yield f"{layer}.self_attn.v_proj.weight", (key_width, input_width)
    yield f"{layer}.self_attn.o_proj.weight", (hidden, query_width)
    yield f"{layer}.post_attention_layernorm.weight", (hidden,)
    yield f"{layer}.mlp.gate_proj.weight", (config["intermediate_size"], hidden)
    yield f"{layer}.mlp.up_proj.weight", (config["intermediate_size"], hidden)
    yield f"{layer}.mlp.down_proj.weight", (hidden, config["intermediate_size"])


def _convolution_shapes(layer: str, hidden: int, options: Row) -> Shapes:
    num_taps = options["conv_kernel_size"]
    num_groups = hidden // options["conv_group_size"]
    for module in f"{layer}.attention_conv", f"{layer}.mlp_conv":
        yield f"{module}.base_kernel", (2, num_taps, hidden)
        yield f"{module}.kernel_projection.weight", (2 * num_taps * num_groups, hidden)
