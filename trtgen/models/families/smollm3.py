"""SmolLM3: Llama in which some layers have no RoPE (NoPE)."""

from dataclasses import replace

from trtgen.models.config import ModelConfig, Rope
from trtgen.models.families import llama
from trtgen.models.family import HfConfig, sliding_fields, unsupported
from trtgen.models.rope import read_rope


def describe(hf_config: HfConfig) -> ModelConfig:
    """Describe NoPE layers as sliding-window layers whose RoPE has frequencies of zero.

    Only sliding-window layers can have a RoPE of their own. Unless the config gives these layers a
    window, their window is the whole context.
    """
    rope = read_rope(hf_config)
    config = llama.like_llama(
        hf_config, rope, mlp_bias=hf_config.mlp_bias, **sliding_fields(hf_config)
    )
    if len(hf_config.no_rope_layers) < config.layers:
        raise unsupported("no_rope_layers", hf_config.no_rope_layers)
    nope_layers = [index for index in range(config.layers) if not hf_config.no_rope_layers[index]]
    if not nope_layers:
        return config
    if config.sliding_layers not in ([], nope_layers):
        raise unsupported("layer_types", hf_config.layer_types)
    return replace(
        config,
        sliding_layers=nope_layers,
        sliding_window=config.sliding_window if config.sliding_layers else config.max_positions,
        sliding_rope=Rope([0.0] * len(rope.frequencies)),
    )


FAMILY = replace(
    llama.FAMILY, architectures=("SmolLM3ForCausalLM", "SmolLM3Model"), describe=describe
)
