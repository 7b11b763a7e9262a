"""GPTBigCode (SantaCoder, StarCoder): GPT-2 with one key and value head for all queries."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trtgen.models import gpt2
from trtgen.models.family import Config, refuse
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    refuse(config, "scale_attn_by_inverse_layer_idx")
    return replace(gpt2.describe(config), kv_heads=1 if config.multi_query else config.n_head)


def arrange(name: str, tensor: NDArray[Any], spec: Spec) -> NDArray[Any]:
    """Without multi-query attention, each head stores its own query, key and value together."""
    if ".qkv." not in name or spec.kv_heads == 1:
        return tensor
    return tensor.reshape(spec.heads, 3, -1).swapaxes(0, 1).reshape(tensor.shape)


FAMILY = replace(
    gpt2.FAMILY,
    architectures=("GPTBigCodeForCausalLM", "GPTBigCodeModel"),
    describe=describe,
    arrange=arrange,
)
