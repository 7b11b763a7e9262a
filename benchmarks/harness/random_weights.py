"""Writing a checkpoint with random weights, in the layout in which its model is published."""

import copy
import json
import re
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness import Row, images
from harness.random_tensors import Tensor, write_tensors

USUAL_VALUES = (0, 0.02)  # These are a mean and a standard deviation.
INT4_GROUP_SIZE = 128
MXFP4_GROUP_SIZE = 32
NVFP4_GROUP_SIZE = 16

# This stands in for a faulty template too: the message "loop" keeps it busy for minutes.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% if message.content == 'loop' %}"
    "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}{% endfor %}assistant:"
)


def quantization_of(config: Row) -> str | None:
    """Return "int4", "nvfp4", "fp8" or "mxfp4" for a quantized shape."""
    settings = config.get("quantization_config", {})
    formats = {"pack-quantized": "int4", "nvfp4-pack-quantized": "nvfp4", "float-quantized": "fp8"}
    return formats.get(settings.get("format"), settings.get("quant_method"))


def write_random_checkpoint(config: Row, folder: Path) -> None:
    """Write a checkpoint for a config.json.

    A config with `mtp_num_hidden_layers` gets the MTP layer of the Qwen3.5 family too.
    """
    tensors = list(_model_tensors(config))
    if _text_config(config).get("mtp_num_hidden_layers"):
        tensors += _mtp_tensors(tensors)
    has_encoder = images.has_encoder(config)
    if has_encoder:
        tensors += images.encoder_tensors(config)
    write_tensors(tensors, folder)
    embedding = next(each for each in tensors if re.search("embed_(tokens|in)|wte", each.name))
    if has_encoder:
        write_tokenizer(embedding.shape[0] - len(images.SPECIAL_TOKENS), folder)
        images.write_processor(folder)
    else:
        write_tokenizer(embedding.shape[0], folder)
    # The config comes last, because it marks the folder as complete.
    (folder / "config.json").write_text(json.dumps(config))


def write_tokenizer(vocabulary_size: int, folder: Path) -> None:
    """Write a byte-level BPE over runs of letters, so that text costs what a real model's does."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())[:vocabulary_size]
    runs = ("".join(run) for length in (2, 3, 4) for run in product(ascii_lowercase, repeat=length))
    merged = list(islice(runs, vocabulary_size - len(alphabet)))
    vocabulary = {token: index for index, token in enumerate(alphabet + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[(run[:-1], run[-1]) for run in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _text_config(config: Row) -> Row:
    return config.get("text_config", config)


def _parameter_shapes(config: Row) -> dict[str, tuple[int, ...]]:
    """Ask transformers for the model's parameters, and name them as published checkpoints do."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    text_config = copy.deepcopy(_text_config(config))  # transformers changes what it is given.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text_config))
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    shapes |= {name: (1,) for name in model.state_dict() if name.endswith("layer_scalar")}
    if text_config["model_type"] == "gpt_neox" and "lm_head.weight" in shapes:
        shapes["embed_out.weight"] = shapes.pop("lm_head.weight")
    if "text_config" in config:
        return {name.replace("model.", "model.language_model."): s for name, s in shapes.items()}
    return shapes


def _model_tensors(config: Row) -> Iterator[Tensor]:
    model_type = _text_config(config)["model_type"]
    dtype = "BF16" if config.get("dtype") == "bfloat16" else "F16"
    quantization = quantization_of(config)
    shapes = _parameter_shapes(config)
    has_experts = any(".experts." in name for name in shapes)
    for name, shape in shapes.items():
        tensor = Tensor(name, shape, dtype, _values_of(name, model_type, has_experts))
        is_expert_matrix = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        if is_expert_matrix and quantization == "mxfp4":
            yield from _as_mxfp4(tensor)
        elif is_expert_matrix and model_type == "qwen3_moe":
            yield from _as_separate_experts(tensor)
        elif name.endswith("_proj.weight") and quantization == "int4":
            yield from _as_int4(tensor)
        elif name.endswith("_proj.weight") and quantization == "nvfp4":
            yield from _as_nvfp4(tensor)
        elif name.endswith("_proj.weight") and quantization == "fp8":
            yield from _as_fp8(tensor)
        else:
            yield tensor


def _values_of(name: str, model_type: str, has_experts: bool) -> tuple[float, float]:
    if "k_norm" in name and model_type == "gemma4_text":
        return 0.1, 0.002  # Nothing else scales its attention scores down.
    if re.search(r"(norm|ln_.)\.weight|layer_scalar", name):
        model_adds_one = model_type == "qwen3_5_text" and "linear_attn" not in name
        return 0 if model_adds_one else 1, 0.02
    if has_experts and "embed_tokens" in name:
        return 0, 8  # Large embeddings keep the tokens apart, so that they spread over the experts.
    return USUAL_VALUES


def _as_mxfp4(experts: Tensor) -> Iterator[Tensor]:
    num_experts, num_columns, num_rows = experts.shape
    groups = num_experts, num_rows, num_columns // MXFP4_GROUP_SIZE
    yield Tensor(f"{experts.name}_blocks", (*groups, MXFP4_GROUP_SIZE // 2), "U8", (0, 1))
    yield Tensor(f"{experts.name}_scales", groups, "U8", (120, 0))


def _as_separate_experts(experts: Tensor) -> Iterator[Tensor]:
    """Split transformers' stacked experts and its fused gate and up, as checkpoints have them."""
    num_experts, num_rows, num_columns = experts.shape
    module, fused_name = experts.name.rsplit(".", 1)
    projections = fused_name.removesuffix("_proj").split("_")
    shape = num_rows // len(projections), num_columns
    for expert, projection in product(range(num_experts), projections):
        yield experts._replace(name=f"{module}.{expert}.{projection}_proj.weight", shape=shape)


def _as_int4(matrix: Tensor) -> Iterator[Tensor]:
    num_rows, num_columns = matrix.shape
    scales_shape = num_rows, num_columns // INT4_GROUP_SIZE
    yield Tensor(f"{matrix.name}_shape", (2,), "I64", matrix.shape)
    yield Tensor(f"{matrix.name}_packed", (num_rows, num_columns // 8), "I32", (8, 2.5))
    yield Tensor(f"{matrix.name}_scale", scales_shape, matrix.dtype, (0.008, 0.0008))


def _as_nvfp4(matrix: Tensor) -> Iterator[Tensor]:
    num_rows, num_columns = matrix.shape
    scales_shape = num_rows, num_columns // NVFP4_GROUP_SIZE
    yield Tensor(f"{matrix.name}_packed", (num_rows, num_columns // 2), "U8", (0, 1))
    yield Tensor(f"{matrix.name}_scale", scales_shape, "F8_E4M3", (200, 20))
    yield Tensor(f"{matrix.name}_global_scale", (1,), "F32", (30000, 0))


def _as_fp8(matrix: Tensor) -> Iterator[Tensor]:
    num_rows, _ = matrix.shape
    yield Tensor(matrix.name, matrix.shape, "F8_E4M3", (0, 64))
    yield Tensor(f"{matrix.name}_scale", (num_rows, 1), matrix.dtype, (0.0003, 0.00003))


def _mtp_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Return the MTP layer's tensors: those of a full-attention layer, and a few of its own."""
    attention = next(tensor for tensor in tensors if ".self_attn." in tensor.name)
    layer, _ = attention.name.split("self_attn")
    mtp = [
        tensor._replace(name=tensor.name.replace(layer, "mtp.layers.0."))
        for tensor in tensors
        if tensor.name.startswith(layer)
    ]
    norm = next(tensor for tensor in tensors if tensor.name.endswith("model.norm.weight"))
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        mtp.append(norm._replace(name=f"mtp.{name}.weight"))
    (hidden_size,) = norm.shape
    mtp.append(Tensor("mtp.fc.weight", (hidden_size, 2 * hidden_size), norm.dtype, USUAL_VALUES))
    return mtp
