"""Writing a checkpoint with random weights, in the layout in which its model is published."""

import hashlib
import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness import Row

POOL = 4_194_301  # of random numbers: a prime, so that no two rows of a matrix are the same
FLOATS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}

# A name, a shape, a type, and the mean and spread of its values, or else the values.
Tensor = tuple[str, tuple[int, ...], str, tuple[float, float]]

# It stands for a faulty template too: the message "loop" keeps it busy for minutes.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% if message.content == 'loop' %}"
    "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}{% endfor %}assistant:"
)


def quantization_of(config: Row) -> str | None:
    settings = config.get("quantization_config", {})
    formats = {"pack-quantized": "int4", "float-quantized": "fp8"}
    return formats.get(settings.get("format"), settings.get("quant_method"))


def write_random_checkpoint(config: Row, folder: Path) -> None:
    """A config with `mtp_num_hidden_layers` gets the MTP layer of the Qwen3.5 family too."""
    tensors = list(_tensors(config))
    if config.get("text_config", config).get("mtp_num_hidden_layers"):
        tensors += _mtp_tensors(tensors)
    write_tensors(tensors, folder)
    write_tokenizer(
        next(t[1][0] for t in tensors if re.search("embed_(tokens|in)|wte", t[0])), folder
    )
    (folder / "config.json").write_text(json.dumps(config))  # last, as it marks the folder as whole


def write_tensors(tensors: list[Tensor], folder: Path) -> None:
    """Each layer has a file. One that a folder beside this one has too is a link to that."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[re.sub(r"(\d)\..*", r"\1", tensor[0])].append(tensor)
    files = {f"{hashlib.md5(repr(g).encode()).hexdigest()}.safetensors": g for g in groups.values()}
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder / "config.json", *folder.glob("*.safetensors")):
        path.unlink(missing_ok=True)
    for _, _, kind, values in tensors:  # or else each thread would make them
        _pool(kind, values)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(_write, (folder / file for file in files), files.values()))
    index = {"metadata": {}, "weight_map": {t[0]: f for f, group in files.items() for t in group}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _tensors(config: Row) -> Iterator[Tensor]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    text = json.loads(json.dumps(config.get("text_config", config)))  # transformers changes it
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text))
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    shapes |= {name: (1,) for name in model.state_dict() if name.endswith("layer_scalar")}
    if text["model_type"] == "gpt_neox" and "lm_head.weight" in shapes:
        shapes["embed_out.weight"] = shapes.pop("lm_head.weight")
    kind, packed = "BF16" if config.get("dtype") == "bfloat16" else "F16", quantization_of(config)
    sparse, usual = any(".experts." in name for name in shapes), (0, 0.02)
    for name, shape in shapes.items():
        if "text_config" in config:
            name = name.replace("model.", "model.language_model.")
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")) and packed == "mxfp4":
            count, columns, rows = shape
            yield f"{name}_blocks", (count, rows, columns // 32, 16), "U8", (0, 1)
            yield f"{name}_scales", (count, rows, columns // 32), "U8", (120, 0)
        elif ".experts." in name and text["model_type"] == "qwen3_moe":
            (count, rows, columns), (module, fused) = shape, name.rsplit(".", 1)
            parts = fused.split("_")[:-1]
            for expert, part in product(range(count), parts):
                own = f"{module}.{expert}.{part}_proj.weight"
                yield own, (rows // len(parts), columns), kind, usual
        elif name.endswith("_proj.weight") and packed == "int4":
            yield f"{name}_shape", (2,), "I64", shape
            yield f"{name}_packed", (shape[0], shape[1] // 8), "I32", (8, 2.5)
            yield f"{name}_scale", (shape[0], shape[1] // 128), kind, (0.008, 0.0008)
        elif name.endswith("_proj.weight") and packed == "fp8":
            yield name, shape, "F8_E4M3", (0, 64)
            yield f"{name}_scale", (shape[0], 1), kind, (0.0003, 0.00003)
        elif "k_norm" in name and text["model_type"] == "gemma4_text":
            yield name, shape, kind, (0.1, 0.002)  # nothing else scales its scores down
        elif re.search(r"(norm|ln_.)\.weight|layer_scalar", name):
            adds_one = text["model_type"] == "qwen3_5_text" and "linear_attn" not in name
            yield name, shape, kind, (1 - adds_one, 0.02)
        else:  # Large embeddings keep the tokens apart, so that they spread over the experts.
            yield name, shape, kind, (0, 8) if sparse and "embed_tokens" in name else usual


def _mtp_tensors(tensors: list[Tensor]) -> Iterator[Tensor]:
    """The MTP layer has the tensors of a full-attention layer, and a few of its own."""
    norm = next(tensor for tensor in tensors if tensor[0].endswith("model.norm.weight"))
    _, (hidden,), kind, _ = norm
    layer = next(tensor[0] for tensor in tensors if ".self_attn." in tensor[0]).split("self_attn")[
        0
    ]
    own = [tensor for tensor in tensors if tensor[0].startswith(layer)]
    for name, *rest in own:
        yield name.replace(layer, "mtp.layers.0."), *rest
    for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        yield f"mtp.{name}.weight", *norm[1:]
    yield "mtp.fc.weight", (hidden, 2 * hidden), kind, (0, 0.02)


@cache
def _pool(kind: str, values: tuple[float, float]) -> NDArray:
    if kind == "I64":
        return np.array(values, np.int64)
    (mean, spread), random = values, np.random.default_rng(0)
    if kind == "U8":
        return random.integers(256, size=POOL, dtype=np.uint8) * spread + mean
    numbers = random.standard_normal(POOL, np.float32) * spread + mean
    if kind == "I32":  # eight codes of four bits
        codes = numbers.round().clip(1, 15).astype(np.uint32)
        return sum(np.roll(codes, -n * 4099) << 4 * n for n in range(8))
    return numbers.astype(FLOATS[kind])


def _write(path: Path, tensors: list[Tensor]) -> None:
    """Each tensor reads its pool from a place of its own, straight into the file."""
    if same := next(path.parents[1].glob(f"*/{path.name}"), None):
        return path.hardlink_to(same)
    header, end = {"__metadata__": {"format": "pt"}}, 0
    tensors = sorted(tensors, key=lambda tensor: -_pool(*tensor[2:]).itemsize)  # for alignment
    for name, shape, kind, values in tensors:
        start, end = end, end + math.prod(shape) * _pool(kind, values).itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape, kind, values in tensors:
            pool, left = _pool(kind, values), math.prod(shape)
            start = 0 if kind == "I64" else zlib.crc32(name.encode()) % POOL
            while left:
                file.write((part := pool[start : start + left]).view(np.uint8))
                start, left = 0, left - len(part)
    partial.rename(path)
    return None


def write_tokenizer(size: int, folder: Path) -> None:
    """Byte-level BPE over short runs of letters, so that text costs what it does in real models."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())[:size]
    runs = ("".join(run) for n in (2, 3, 4) for run in product(ascii_lowercase, repeat=n))
    merged = list(islice(runs, size - len(alphabet)))
    vocabulary = {token: index for index, token in enumerate(alphabet + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(run[:-1], run[-1]) for run in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
