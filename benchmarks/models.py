"""The models that the benchmarks run."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from trtgen.models.catalog import describe

WORK = Path(__file__).parents[1] / "engines" / "benchmarks"

# Shapes that get random weights: a step takes the same time whatever the weights are.
LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
SHAPES: dict[str, dict[str, Any]] = {
    "santacoder": {
        "model_type": "gpt_bigcode",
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
PROMPT_IDS = 200  # prompts are drawn from the first ids, which every vocabulary has


class Model(NamedTuple):
    name: str
    source: str
    dtype: str


def random_prompt(length: int, seed: int | None = 0) -> list[int]:
    return np.random.default_rng(seed).integers(PROMPT_IDS, size=length).tolist()


def find_model(name: str, dtype: str) -> Model:
    """`name` is one of the names above, a hub id or a checkpoint folder."""
    if name not in SHAPES:
        return Model(Path(name).name, HUB_IDS.get(name, name), dtype)
    if not (WORK / name / "config.json").exists():
        write_random_checkpoint(SHAPES[name], WORK / name)
    return Model(name, str(WORK / name), dtype)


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
    (folder / "config.json").write_text(json.dumps(config))  # last, as it marks the folder as whole
