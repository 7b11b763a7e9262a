"""Checking a `ModelConfig` that was read from a manifest, before any memory is sized by it."""

from dataclasses import asdict
from typing import Any

from trtgen.errors import whole_number
from trtgen.models.config import ModelConfig

SIZES = ("vocabulary", "max_positions", "hidden", "heads", "kv_heads", "head_dim", "query_period")


def validate_config(config: ModelConfig) -> None:
    """Raise an error that names the field, if a field is out of range or contradicts another."""
    whole_number("layers", config.layers, 1)
    _validate_per_layer_lists(config)
    if config.sliding_layers:
        whole_number("sliding_window", config.sliding_window, 1)
    if config.delta:
        for name, size in asdict(config.delta).items():
            whole_number(name, size, 1)
    if config.experts:
        whole_number("chosen", config.experts.chosen, 1, config.experts.count)
    _validate_layers(config)
    _validate_ropes(config)


def _validate_per_layer_lists(config: ModelConfig) -> None:
    lists: dict[str, Any] = {"attention_scales": config.attention_scales, **config.by_layer}
    for name, values in lists.items():
        if len(values) != config.layers:
            raise ValueError(f"{name} must have a value for each of the layers")
    for name, values in config.by_layer.items():
        shared_value = getattr(config, name, None)
        if not isinstance(shared_value, int):
            raise ValueError(f"by_layer cannot hold {name!r:.80}")
        if isinstance(shared_value, bool) and not set(values) <= {True, False}:
            raise ValueError(f"{name} must be true or false in each layer")


def _validate_layers(config: ModelConfig) -> None:
    earlier_is_sliding = set()
    for index, layer in enumerate(config.each_layer):
        for name in SIZES:
            whole_number(name, getattr(layer, name), 1)
        has_experts = layer.sparse and config.experts
        whole_number("intermediate", layer.intermediate, 0 if has_experts else 1)
        if layer.heads % layer.kv_heads:
            raise ValueError("heads must be a multiple of kv_heads")
        if layer.recurrent and not config.delta:
            raise ValueError("a recurrent layer needs delta")
        is_sliding = index in config.sliding_layers
        if layer.shares_kv and is_sliding not in earlier_is_sliding:
            raise ValueError("shares_kv needs an earlier layer with the same window")
        earlier_is_sliding.add(is_sliding)


def _validate_ropes(config: ModelConfig) -> None:
    max_pairs = max(layer.head_dim for layer in config.each_layer) // 2
    for rope in config.ropes.values():
        num_pairs = len(rope.frequencies)
        long_rope_fits = rope.threshold is None or len(rope.long_frequencies or ()) == num_pairs
        if not (0 < num_pairs <= max_pairs and long_rope_fits):
            raise ValueError("the rope's frequencies do not fit head_dim")
