"""Finding the models that the benchmarks run."""

import json
import math
import re
import shutil
import tomllib
from pathlib import Path

from trtgen.engine.locations import default_folder
from trtgen.host import default_root
from trtgen.kernels.layers import layers_of
from trtgen.kernels.span import BLOCK_SIZE, blocks_for
from trtgen.models.catalog import describe
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.config import ModelConfig
from trtgen.models.quantized.catalog import split_config
from trtgen.step.layer_cache import cache_for

from harness import Row
from harness.models import Model
from harness.random_weights import packing, write_random_checkpoint

WORK = default_root() / "benchmarks"
SHAPES = tomllib.loads(Path(__file__).with_name("shapes.toml").read_text())
TWIN = "llama-like-"
HUB_IDS = {
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
NAMES = f"{', '.join([*HUB_IDS, *SHAPES])}, SHAPE-8-layers, {TWIN}SHAPE, hub ids or folders"


def shape(name: str) -> Row | None:
    """The config of a model with random weights: a step takes the same time whatever they are."""
    if name.startswith(TWIN) and (config := shape(name.removeprefix(TWIN))):
        _, model_config = describe(config)
        width = (
            model_config.intermediate
            if model_config.gated
            else 256 * round(model_config.intermediate * 2 / 3 / 256)
        )
        return SHAPES["llama-8b"] | {
            "vocab_size": model_config.vocabulary,
            "num_hidden_layers": model_config.layers,
            "hidden_size": model_config.hidden,
            "intermediate_size": width,
            "num_attention_heads": model_config.heads,
            "num_key_value_heads": model_config.kv_heads,
            "head_dim": model_config.head_dim,
            "tie_word_embeddings": model_config.tied,
            "dtype": config.get("dtype", "float16"),
        }
    if (cut := re.fullmatch(r"(.+)-(\d+)-layers", name)) and (config := shape(cut[1])):
        layers = {"n_layer" if "n_layer" in config else "num_hidden_layers": int(cut[2])}
        text = config.get("text_config")
        return config | ({"text_config": text | layers} if text else layers)
    config = dict(SHAPES.get(name, {}))
    return SHAPES.get(config.pop("like", None), {}) | config or None


def find_model(name: str, dtype: str | None, device: str, usual_dtype: str = "float16") -> Model:
    """A shape has its files only after `provide`."""
    if config := shape(name):
        folder, (family, model_config) = WORK / name, describe(split_config(config)[0])
    else:
        checkpoint = Checkpoint(source := HUB_IDS.get(name, name))
        folder = Path(source if Path(source).is_dir() else checkpoint.folder)
        family, model_config, config = checkpoint.family, checkpoint.config, {}
    dtype = dtype or ("float32" if device == "cpu" else config.get("dtype", usual_dtype))
    item = 4 if device == "cpu" or dtype == "float32" else 2
    caches = [cache_for(layer) for layer in layers_of(model_config)]
    full = sum(cache.block_bytes(item) for cache in caches if not cache.hybrid)
    recent = sum(cache.block_bytes(item) for cache in caches if cache.hybrid)
    return Model(
        Path(name).name,
        str(folder.resolve()),
        dtype,
        device,
        model_config.max_positions,
        sum(map(math.prod, model_config.weight_shapes().values())),
        *_weight_bytes(model_config, packing(config), item),
        token_bytes=full // BLOCK_SIZE,
        sequence_bytes=recent * (2 * blocks_for(model_config.sliding_window or 0) + 2),
        window=model_config.sliding_window,
        settings={} if dtype == family.dtype else {"dtype": dtype},
        config=config,
    )


def provide(model: Model) -> Model:
    saved = Path(model.source, "config.json")
    if model.config and not (saved.exists() and json.loads(saved.read_text()) == model.config):
        write_random_checkpoint(model.config, saved.parent)
    return model


def discard(model: Model) -> None:
    """Deletes a shape's files and engines. Those of a real model stay."""
    if model.config:
        engine = default_folder(model.source)
        for folder in (model.source, *engine.parent.glob(f"{engine.name}*")):
            shutil.rmtree(folder, ignore_errors=True)


def _weight_bytes(model_config: ModelConfig, packed: str | None, item: int) -> tuple[int, int]:
    """All of them, and those that a lone token's step reads."""
    head = "embedding.weight" if model_config.tied else "head.weight"
    bits, held, read = {"int4": 4.125, "mxfp4": 4.25, "fp8": 8}.get(packed), 0.0, 0.0
    for name, sizes in model_config.weight_shapes().items():
        expert = ".experts_" in name
        is_packed = len(sizes) == 2 and (expert if packed == "mxfp4" else "layers." in name)
        held += (size := math.prod(sizes) * (bits / 8 if bits and is_packed else item))
        looked_up = name.endswith("embedding.weight") and name != head
        share = (
            model_config.experts.chosen / model_config.experts.count if expert else not looked_up
        )
        read += size * share
    return round(held), round(read)
