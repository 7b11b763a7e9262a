"""Granite: Llama with factors on the embedding, the scores, each branch's output and the logits."""

from dataclasses import replace
from typing import Any

import numpy as np

from trtgen.models.config import ModelConfig
from trtgen.models.families import llama
from trtgen.models.family import HfConfig, unsupported
from trtgen.models.rope import read_rope
from trtgen.models.tensors import Readers


def describe(hf_config: HfConfig) -> ModelConfig:
    """Divide the residual stream by `residual_multiplier`, so that no matrix has to change.

    Only norms read the stream, and they give the same results once their epsilon is scaled too.
    """
    for field in "residual_multiplier", "attention_multiplier", "logits_scaling":
        if not getattr(hf_config, field) > 0:
            raise unsupported(field, getattr(hf_config, field))
    config = llama.like_llama(
        hf_config,
        read_rope(hf_config),
        embedding_scale=hf_config.embedding_multiplier / hf_config.residual_multiplier,
        attention_scales=[float(hf_config.attention_multiplier)] * hf_config.num_hidden_layers,
        mlp_bias=hf_config.mlp_bias,
    )
    return replace(config, norm_epsilon=config.norm_epsilon / hf_config.residual_multiplier**2)


def fold(stored: Readers, hf_config: dict[str, Any]) -> Readers:
    """Fold `logits_scaling` into the final norm. The LM head cannot take it, as it may be tied."""
    gain = stored["norm.weight"]
    divisor = hf_config.get("logits_scaling", 1)
    return stored | {"norm.weight": lambda: gain().astype(np.float32) / divisor}


FAMILY = replace(
    llama.FAMILY,
    architectures=("GraniteForCausalLM", "GraniteModel"),
    describe=describe,
    fold=fold,
    folded=("norm.weight",),
)
