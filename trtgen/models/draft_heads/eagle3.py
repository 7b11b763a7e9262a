"""EAGLE-3: one layer that runs once for each draft, on a hidden state and the token after it."""

from collections.abc import Container

from trtgen.models.config import ModelConfig
from trtgen.models.draft_heads.layers import (
    Description,
    HfJson,
    check_target_sizes,
    describe_layers,
    head_config,
    with_modules,
)
from trtgen.models.family import unsupported


def describe(hf_config: HfJson, stored: Container[str], target: ModelConfig) -> Description:
    options = hf_config | (hf_config.get("eagle_config") or {})
    if options.get("use_aux_hidden_state") is False:
        raise unsupported("use_aux_hidden_state", False)
    family, layers = describe_layers(hf_config, stored)
    if layers.layers != 1:
        raise unsupported("num_hidden_layers", layers.layers)
    check_target_sizes(hf_config, layers, target)

    target_layers = _target_layers(hf_config, target)
    modules = {"fc": ["fc"], "hidden_norm": ["layers.0.hidden_norm"]}
    states_norm = None
    if options.get("norm_before_fc"):
        states_norm = "joint"
        modules["states_norm"] = ["input_norm"]
    elif options.get("fc_norm"):
        states_norm = "each"
        modules["states_norm"] = [f"fc_norm.{index}" for index in range(len(target_layers))]
    config = head_config(
        layers,
        target,
        method="eagle3",
        target_layers=target_layers,
        states_norm=states_norm,
        norm_before_residual=bool(options.get("norm_before_residual")),
        feeds_normed=bool(options.get("norm_output")),
    )
    logit_scale = float(options.get("logit_scale", 1.0))
    return Description(config, with_modules(family, modules), logit_scale)


def _target_layers(hf_config: HfJson, target: ModelConfig) -> list[int]:
    """Return the layers of the target whose outputs the head reads.

    Inside `eagle_config` the ids are of the layers that write the states, as ours are.

    Elsewhere, and in the default, they are of the layers that read them.
    """
    field = "eagle_aux_hidden_state_layer_ids"
    writers = (hf_config.get("eagle_config") or {}).get(field)
    if writers and not hf_config.get(field):
        return list(writers)
    readers = hf_config.get(field) or (2, target.layers // 2, target.layers - 3)
    return [index - 1 for index in readers]
