"""Finding the models that the benchmarks run, and writing those with random weights."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trtgen.host import default_root
from trtgen.models.catalog import describe
from trtgen.models.checkpoint import Checkpoint

from harness.models import Model

WORK = default_root() / "benchmarks"

# Shapes that get random weights: a step takes the same time whatever the weights are.
LLAMA_3 = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
SHAPES: dict[str, dict[str, Any]] = {
    "santacoder": {
        "model_type": "gpt_bigcode",
        "architectures": ["GPTBigCodeForCausalLM"],
        "vocab_size": 49280,
        "n_positions": 2048,
        "n_layer": 24,
        "n_embd": 2048,
        "n_head": 16,
        "bos_token_id": 49152,
        "eos_token_id": 49152,
    },
    "llama-1b": LLAMA_3
    | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
    | {"tie_word_embeddings": True},
    "llama-8b": LLAMA_3
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
}
HUB_IDS = {
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
POOL = 16_777_259  # of random numbers: a prime, so that no two rows of a matrix are the same
SHARDS = 32

# It stands for a faulty template too: the message "loop" keeps it busy for minutes.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% if message.content == 'loop' %}"
    "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}{% endfor %}assistant:"
)


def find_model(name: str, dtype: str, device: str) -> Model:
    """`name` is one of the names above, a hub id or a checkpoint folder."""
    source = HUB_IDS.get(name, name)
    if name in SHAPES:
        source, config = WORK / name, WORK / name / "config.json"
        if not config.exists() or json.loads(config.read_text()) != SHAPES[name]:
            write_random_checkpoint(SHAPES[name], source)
    checkpoint = Checkpoint(str(source))
    spec, item_bytes = checkpoint.spec, 4 if device == "cpu" or dtype == "float32" else 2
    parameters = sum(map(math.prod, spec.weight_shapes().values()))
    token_bytes = 2 * spec.layers * spec.kv_heads * spec.head_dim * item_bytes
    sizes = spec.max_positions, parameters, token_bytes
    settings = {} if dtype == checkpoint.family.dtype else {"dtype": dtype}
    folder = Path(source if Path(source).is_dir() else checkpoint.folder).resolve()
    return Model(Path(name).name, str(folder), dtype, device, *sizes, settings)


def write_random_checkpoint(config: dict[str, Any], folder: Path) -> None:
    """Each tensor reads one pool of random numbers from a place of its own."""
    family, spec = describe(config)
    random = np.random.default_rng(0)
    pool = (random.standard_normal(POOL, np.float32) * 0.02).astype(np.float16)
    stored = []
    for name, (rows, *rest) in spec.weight_shapes().items():
        parts, keys = family.stored_names(name), spec.kv_heads * spec.head_dim
        heights = [rows] if len(parts) == 1 else [rows - 2 * keys, keys, keys]
        for part, height in zip(parts, heights, strict=True):
            full_name = part if name == "head.weight" else family.prefixes[0] + part
            stored.append((full_name, (height, *rest), name.endswith("norm.weight")))
    starts = random.choice(POOL, len(stored), replace=False)

    def write_shard(shard: int) -> dict[str, str]:
        tensors, file = {}, f"model-{shard}.safetensors"
        for (name, shape, is_gain), start in list(zip(stored, starts, strict=True))[shard::SHARDS]:
            values = np.resize(np.roll(pool, start)[: math.prod(shape)], shape)
            tensors[name] = values + 1 if is_gain else values
        save_file(tensors, folder / file, metadata={"format": "pt"})
        return dict.fromkeys(tensors, file)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(8) as threads:
        files = dict(item for s in threads.map(write_shard, range(SHARDS)) for item in s.items())
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    write_tokenizer(spec.vocabulary, folder)
    (folder / "config.json").write_text(json.dumps(config))  # last, as it marks the folder as whole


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
