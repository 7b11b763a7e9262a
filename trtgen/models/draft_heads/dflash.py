"""DFlash and DFlash 2, which draft a whole block of tokens in one pass.

The target's states become keys and values in each of the head's layers. The block is the last token
and then mask tokens, and the output at each mask is the guess for that position.
"""

import math
from collections.abc import Container
from typing import Any

from trtgen.errors import whole_number
from trtgen.models.config import ModelConfig
from trtgen.models.draft_heads.config import Convolution, Selector
from trtgen.models.draft_heads.layers import (
    Description,
    HfJson,
    check_target_sizes,
    describe_layers,
    head_config,
    is_speculators_format,
    misfit,
    with_modules,
)
from trtgen.models.family import in_layer, unsupported

MODULES = {
    "fc": ["fc"],
    "hidden_norm": ["hidden_norm"],
    "selector_projection": ["candidate_selector.hidden_projection"],
    "predecessor_codebook": ["candidate_selector.predecessor_codebook"],
    "successor_codebook": ["candidate_selector.successor_codebook"],
    **in_layer(
        {
            "attention_conv.weight": ["attention_conv.base_kernel"],
            "attention_conv_projection": ["attention_conv.kernel_projection"],
            "mlp_conv.weight": ["mlp_conv.base_kernel"],
            "mlp_conv_projection": ["mlp_conv.kernel_projection"],
        }
    ),
}
# Variants of the method that we lack, each with the value that turns it off.
VARIANTS = {
    "sample_from_anchor": False,
    "use_swa": False,
    "attention_value_scale": None,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
}


def describe(hf_config: HfJson, stored: Container[str], target: ModelConfig) -> Description:
    options = hf_config | (hf_config.get("dflash_config") or {})
    for name, off in VARIANTS.items():
        if options.get(name) not in (off, None):
            raise unsupported(name, options[name])
    family, layers = describe_layers(hf_config, stored)
    check_target_sizes(hf_config, layers, target)

    speculators = is_speculators_format(hf_config)
    second_version = "layers.0.attention_conv.base_kernel" in stored
    block_size = whole_number("block_size", options.get("block_size", 8 if speculators else 16), 2)
    mask_token = options.get("mask_token_id")
    config = head_config(
        layers,
        target,
        method="dflash",
        max_drafts=block_size - 1,
        target_layers=_target_layers(options, layers, target),
        # The original reads transformers' `hidden_states`, of which the last is normed.
        reads_final_norm=not speculators,
        mask_token=whole_number("mask_token_id", mask_token, 0, target.vocabulary - 1),
        causal_layers=_causal_layers(options, layers, second_version),
        embedding_scale=_embedding_scale(options, target),
        logit_cap=options.get("final_logit_softcapping") or None,
        **_second_version_fields(options, layers) if second_version else {},
    )
    logit_scale = float(options.get("output_multiplier", 1.0))
    return Description(config, with_modules(family, MODULES), logit_scale)


def _target_layers(options: HfJson, layers: ModelConfig, target: ModelConfig) -> list[int]:
    if is_speculators_format(options):  # It numbers a state by the layer that reads it.
        return [index - 1 for index in options.get("aux_hidden_state_layer_ids") or ()]
    num_layers = options.get("num_target_layers", target.layers)
    if num_layers != target.layers:
        raise misfit(f"it is for {num_layers} layers, and the model has {target.layers}")
    if named := options.get("target_layer_ids"):
        return list(named)
    if layers.layers == 1:
        return [num_layers // 2]
    # The default spreads them evenly from layer 1 to the third from the end.
    return [round(1 + n * (num_layers - 4) / (layers.layers - 1)) for n in range(layers.layers)]


def _embedding_scale(options: HfJson, target: ModelConfig) -> float:
    """Return the factor for the block's embeddings.

    The `dflash` package's heads for Gemma expect Gemma's own factor, which their configs leave out.
    """
    has_gemma_scale = math.isclose(target.embedding_scale, math.sqrt(target.hidden))
    inherits = has_gemma_scale and not is_speculators_format(options)
    return float(options.get("input_embedding_scale", target.embedding_scale if inherits else 1))


def _causal_layers(options: HfJson, layers: ModelConfig, second_version: bool) -> list[int]:
    if is_speculators_format(options):
        non_causal = options.get("sliding_window_non_causal", second_version)
        return [] if non_causal else layers.sliding_layers
    causal = options.get("is_causal", options.get("causal"))
    if causal is None:
        return layers.sliding_layers
    return list(range(layers.layers)) if causal else []


def _second_version_fields(options: HfJson, layers: ModelConfig) -> dict[str, Any]:
    def size(name: str, default: int, most: int) -> int:
        return whole_number(name, options.get(name, default), 1, most)

    convolution = Convolution(
        num_taps=size("conv_kernel_size", 2, most=8),
        group_size=size("conv_group_size", 16, most=layers.hidden),
    )
    if layers.hidden % convolution.group_size:
        raise unsupported("conv_group_size", convolution.group_size)
    selector = Selector(
        rank=size("selector_rank", 256, most=2**16),
        top_k=size("selector_top_k", 16, most=layers.vocabulary),
    )
    return {"convolution": convolution, "selector": selector}
