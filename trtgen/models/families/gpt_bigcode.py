"""GPTBigCode (SantaCoder, StarCoder): GPT-2 with multi-query attention."""

from dataclasses import replace

from trtgen.models.config import ModelConfig
from trtgen.models.families import gpt2
from trtgen.models.family import HfConfig, refuse, split_heads


def describe(hf_config: HfConfig) -> ModelConfig:
    refuse(hf_config, "scale_attn_by_inverse_layer_idx")
    return replace(
        gpt2.describe(hf_config), kv_heads=1 if hf_config.multi_query else hf_config.n_head
    )


FAMILY = replace(
    gpt2.FAMILY,
    architectures=("GPTBigCodeForCausalLM", "GPTBigCodeModel"),
    describe=describe,
    arrange=split_heads,
    fan_in_fan_out=False,
)
