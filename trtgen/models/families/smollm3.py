"""SmolLM3: Llama in which some layers do not rotate their queries and keys."""

from dataclasses import replace

from trtgen.models.families import llama
from trtgen.models.family import Config, sliding_fields, unsupported
from trtgen.models.rope import read_rope
from trtgen.models.spec import Rope, Spec


def describe(config: Config) -> Spec:
    """Only sliding layers can have their own rotation, so those without one count as sliding.

    They turn by angles of zero. Unless the config gives them a window, theirs is the whole context.
    """
    rope = read_rope(config)
    spec = llama.like_llama(config, rope, mlp_bias=config.mlp_bias, **sliding_fields(config))
    if len(config.no_rope_layers) < spec.layers:
        raise unsupported("no_rope_layers", config.no_rope_layers)
    still = [index for index in range(spec.layers) if not config.no_rope_layers[index]]
    if not still:
        return spec
    if spec.sliding_layers not in ([], still):
        raise unsupported("layer_types", config.layer_types)
    return replace(
        spec,
        sliding_layers=still,
        sliding_window=spec.sliding_window if spec.sliding_layers else spec.max_positions,
        sliding_rope=Rope([0.0] * len(rope.frequencies)),
    )


FAMILY = replace(
    llama.FAMILY, architectures=("SmolLM3ForCausalLM", "SmolLM3Model"), describe=describe
)
