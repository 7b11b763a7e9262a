"""GPTBigCode (SantaCoder, StarCoder): GPT-2 with one key and value head for all queries."""

from dataclasses import replace

from trtgen.models.families import gpt2
from trtgen.models.family import Config, refuse, split_heads
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    refuse(config, "scale_attn_by_inverse_layer_idx")
    return replace(gpt2.describe(config), kv_heads=1 if config.multi_query else config.n_head)


FAMILY = replace(
    gpt2.FAMILY,
    architectures=("GPTBigCodeForCausalLM", "GPTBigCodeModel"),
    describe=describe,
    arrange=split_heads,
    fan_in_fan_out=False,
)
