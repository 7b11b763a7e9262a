"""Shapes: the configs of published models, which the benchmarks fill with random weights."""

import re
import tomllib
from pathlib import Path

from trtgen.models.catalog import describe

from harness import Row

SHAPES = tomllib.loads(Path(__file__).with_name("shapes.toml").read_text())
LLAMA_LIKE = "llama-like-"


def shape(name: str) -> Row | None:
    """Return the config.json for a shape's name, or None if the name is no shape.

    "llama-like-SHAPE" is a Llama with the sizes of SHAPE. "SHAPE-8-layers" has only 8 layers.
    """
    if name.startswith(LLAMA_LIKE) and (config := shape(name.removeprefix(LLAMA_LIKE))):
        return _llama_like(config)
    shortened = re.fullmatch(r"(.+)-(\d+)-layers", name)
    if shortened and (config := shape(shortened[1])):
        return _with_layers(config, int(shortened[2]))
    if name not in SHAPES:
        return None
    config = dict(SHAPES[name])
    base = SHAPES.get(config.pop("like", None), {})
    return base | config


def _llama_like(config: Row) -> Row:
    _, sizes = describe(config)
    intermediate_size = sizes.intermediate
    if not sizes.gated:  # Llama's MLP has three matrices where this one has two.
        intermediate_size = 256 * round(intermediate_size * 2 / 3 / 256)
    return SHAPES["llama-8b"] | {
        "vocab_size": sizes.vocabulary,
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "intermediate_size": intermediate_size,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "tie_word_embeddings": sizes.tied,
        "dtype": config.get("dtype", "float16"),
    }


def _with_layers(config: Row, num_layers: int) -> Row:
    layers = {"n_layer" if "n_layer" in config else "num_hidden_layers": num_layers}
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | layers}
    return config | layers
