"""Gemma 4: full-attention layers have larger heads, and the last layers may share a KV cache.

The small models have a further embedding for each layer, and one has experts beside each MLP.
Of a checkpoint that also takes images or sound, this is the text model.
"""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trtgen.models.config import ModelConfig
from trtgen.models.families import gemma3, llama
from trtgen.models.family import (
    HfConfig,
    Names,
    experts_of,
    in_layer,
    require,
    require_shape,
    sliding_fields,
    stack_experts,
    unsupported,
    with_layers,
)
from trtgen.models.rope import read_rope
from trtgen.models.tensors import Readers, read_once

LAYER_MODULES = in_layer(
    {
        "scale.weight": ["layer_scalar"],
        "input_gate": ["per_layer_input_gate"],
        "input_out": ["per_layer_projection"],
        "input_output_norm": ["post_per_layer_input_norm"],
        "router": ["router.proj"],
        "router_norm.weight": ["router.scale"],
        "experts_scale.weight": ["router.per_expert_scale"],
        "experts_gate_up.weight": ["experts.gate_up_proj"],
        "experts_down.weight": ["experts.down_proj"],
        "experts_norm": ["pre_feedforward_layernorm_2"],
        "experts_output_norm": ["post_feedforward_layernorm_2"],
        "shared_output_norm": ["post_feedforward_layernorm_1"],
    }
)
# The checkpoint has each of these once, for all layers together.
OF_ALL_LAYERS = {
    "layers.{}.input_embedding": ["embed_tokens_per_layer"],
    "layers.{}.input_projection": ["per_layer_model_projection"],
    "layers.{}.input_norm": ["per_layer_projection_norm"],
}
PER_EXPERT = in_layer(
    {
        "experts_gate_up": ["experts.*.gate_proj", "experts.*.up_proj"],
        "experts_down": ["experts.*.down_proj"],
    }
)


def describe(hf_config: HfConfig) -> ModelConfig:
    text = hf_config.get_text_config()
    kinds = text.layer_types
    layers = list(text.per_layer_config)
    first_shared = len(kinds) - text.num_kv_shared_layers  # From here on, layers have no KV cache.
    require(text, "use_bidirectional_attention", None, "vision")
    # gemma4_unified has no fields for per-layer embeddings or for experts.
    layer_input = getattr(text, "hidden_size_per_layer_input", None) or 0
    if layer_input:
        require(text, "vocab_size_per_layer_input", text.vocab_size)
    if first_shared < 0 or set(kinds[:first_shared]) != set(kinds):
        raise unsupported("num_kv_shared_layers", text.num_kv_shared_layers)
    heads = [(layer.head_dim, layer.num_key_value_heads) for layer in layers]
    if len(set(zip(kinds, heads, strict=True))) > len(set(kinds)):
        raise unsupported("per_layer_config", heads)

    ropes = {kind: read_rope(layers[kinds.index(kind)], layer_type=kind) for kind in set(kinds)}
    config = llama.like_llama(
        layers[0],
        ropes["full_attention"],
        act="hidden_activation",
        tied=hf_config.tie_word_embeddings,
        block="sandwich",
        embedding_scale=text.hidden_size**0.5,
        logit_cap=text.final_logit_softcapping,
        attention_scales=[1.0] * len(kinds),
        qk_norm=True,
        value_norm=True,
        sliding_rope=ropes.get("sliding_attention"),
        layer_input=layer_input,
        layer_scale=True,
        **sliding_fields(text),
    )
    if getattr(text, "enable_moe_block", False):
        width = text.moe_intermediate_size
        experts = experts_of(text, "top_k_experts", intermediate=width, scaled=True, own_norms=True)
        config = replace(config, sparse=True, experts=experts)
    shares_kv = [index >= first_shared for index in range(config.layers)]
    shared_width = config.intermediate * (2 if text.use_double_wide_mlp else 1)
    return with_layers(
        config,
        head_dim=[layer.head_dim for layer in layers],
        kv_heads=[layer.num_key_value_heads for layer in layers],
        keys_as_values=[text.attention_k_eq_v and kind == "full_attention" for kind in kinds],
        shares_kv=shares_kv,
        intermediate=[shared_width if shares else config.intermediate for shares in shares_kv],
    )


def of_layer(layer: ModelConfig) -> Names:
    """Name a layer's QKV modules, as it may lack the projection for keys or for values."""
    return in_layer({"qkv": [f"self_attn.{part[0]}_proj" for part in layer.qkv_parts]})


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Cut one layer's part out of the per-layer embedding and out of its projection."""
    match name.split("."):
        case [_, layer, "input_embedding", _]:
            return tensor.reshape(len(tensor), config.layers, -1)[:, int(layer)]
        case [_, layer, "input_projection", _]:
            require_shape(tensor, config.layers * config.layer_input, None)
            return tensor.reshape(config.layers, config.layer_input, -1)[int(layer), :]
    return stack_experts(name, tensor, config)


def fold(stored: Readers, hf_config: dict[str, Any]) -> Readers:
    """Read the per-layer embedding only once. It has several GB, and every layer needs a part."""
    table = "embed_tokens_per_layer.weight"
    return stored | {table: read_once(stored[table])} if table in stored else stored


FAMILY = replace(
    gemma3.FAMILY,
    architectures=(
        *("Gemma4ForCausalLM", "Gemma4TextModel"),
        *("Gemma4ForConditionalGeneration", "Gemma4Model"),
    ),
    describe=describe,
    layer_fields=("head_dim", "num_key_value_heads"),
    arrange=arrange,
    fold=fold,
    modules={**gemma3.FAMILY.modules, **LAYER_MODULES, **OF_ALL_LAYERS},
    of_layer=of_layer,
    other_layouts=(PER_EXPERT,),
    other_modules=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
)
