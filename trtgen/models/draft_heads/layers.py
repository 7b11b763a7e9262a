"""What the readers of all methods share: a head's decoder layers, and its fit to the target."""

from collections.abc import Container
from dataclasses import fields, replace
from typing import Any, NamedTuple

from trtgen.errors import TrtgenError
from trtgen.models.catalog import describe
from trtgen.models.config import ModelConfig
from trtgen.models.draft_heads.config import DraftHeadConfig
from trtgen.models.family import Family, Names, unsupported

HfJson = dict[str, Any]  # The content of a config.json.

LAYER_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class Description(NamedTuple):
    config: DraftHeadConfig
    family: Family  # It names the head's tensors in the checkpoint.
    logit_scale: float = 1.0


def is_speculators_format(hf_config: HfJson) -> bool:
    return "speculators_model_type" in hf_config


def describe_layers(hf_config: HfJson, stored: Container[str]) -> tuple[Family, ModelConfig]:
    """Read the layers of a DFlash or EAGLE-3 head.

    Whatever their `model_type`, these are Qwen3's layers, with or without the norms of the queries
    and keys. Only the defaults of the config differ.
    """
    layer_config = dict(hf_config.get("transformer_layer_config") or hf_config)
    model_type = layer_config.get("model_type", "qwen3")
    if model_type not in LAYER_TYPES:
        raise unsupported("model_type", model_type)
    for name in ("architectures", "auto_map", "is_causal"):
        layer_config.pop(name, None)
    if model_type != "qwen3":
        num_heads = layer_config.setdefault("num_attention_heads", 32)
        layer_config.setdefault("num_key_value_heads", num_heads)
        if not layer_config.get("head_dim"):
            layer_config["head_dim"] = layer_config.get("hidden_size", 4096) // num_heads
    layer_config["use_sliding_window"] = "sliding_attention" in (
        layer_config.get("layer_types") or ()
    )
    family, config = describe(layer_config | {"model_type": "qwen3"})
    if config.layers < 1:
        raise unsupported("num_hidden_layers", config.layers)
    return family, replace(config, qk_norm="layers.0.self_attn.q_norm.weight" in stored)


def head_config(layers: ModelConfig, target: ModelConfig, **head_fields: Any) -> DraftHeadConfig:
    """Join a head's layers with its other fields. A head runs at all of its target's positions."""
    inherited = {each.name: getattr(layers, each.name) for each in fields(ModelConfig)}
    inherited |= {"tied": False, "max_positions": target.max_positions}
    config = DraftHeadConfig(
        **inherited | head_fields,
        target_hidden=target.hidden,
        target_vocabulary=target.vocabulary,
    )
    if target.embedding_width:
        raise misfit("it needs a model whose embedding is as wide as its layers")
    if not config.target_layers or not set(config.target_layers) <= set(range(-1, target.layers)):
        raise misfit(
            f"it reads the outputs of layers {config.target_layers}, "
            f"and the model has layers 0 to {target.layers - 1}"
        )
    return config


def check_target_sizes(hf_config: HfJson, layers: ModelConfig, target: ModelConfig) -> None:
    hidden = hf_config.get("target_hidden_size") or layers.hidden
    if hidden != target.hidden:
        raise misfit(f"it is for a hidden size of {hidden}, and the model has {target.hidden}")
    if layers.vocabulary != target.vocabulary:
        raise misfit(
            f"it is for a vocabulary of {layers.vocabulary} tokens, "
            f"and the model has {target.vocabulary}"
        )


def with_modules(family: Family, modules: Names) -> Family:
    return replace(family, modules={**family.modules, **modules})


def misfit(reason: str) -> TrtgenError:
    return TrtgenError(f"The draft head does not fit the model: {reason}.")
