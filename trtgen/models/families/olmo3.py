"""OLMo 3: OLMo 2 with sliding-window layers, which have a RoPE of their own."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import olmo2
from trtgen.models.family import HfConfig, sliding_fields
from trtgen.models.rope import read_ropes


def describe(hf_config: HfConfig) -> ModelConfig:
    full, sliding = read_ropes(hf_config)
    return olmo2.like_olmo(hf_config, full, sliding_rope=sliding, **sliding_fields(hf_config))


FAMILY = replace(olmo2.FAMILY, architectures=("Olmo3ForCausalLM", "Olmo3Model"), describe=describe)
