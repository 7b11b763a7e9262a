"""OLMo 3: OLMo 2 with sliding layers, which have a rotation of their own."""

from dataclasses import replace

from trtgen.models.families import olmo2
from trtgen.models.family import Config, sliding_fields
from trtgen.models.rope import read_ropes
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    full, sliding = read_ropes(config)
    return olmo2.like_olmo(config, full, sliding_rope=sliding, **sliding_fields(config))


FAMILY = replace(olmo2.FAMILY, architectures=("Olmo3ForCausalLM", "Olmo3Model"), describe=describe)
