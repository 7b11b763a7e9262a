"""Granite: Llama with factors on the embedding, the scores, each branch's output and the logits."""

from dataclasses import replace
from typing import Any

import numpy as np

from trtgen.models.families import llama
from trtgen.models.family import Config, unsupported
from trtgen.models.rope import read_rope
from trtgen.models.spec import Spec
from trtgen.models.tensors import Readers


def describe(config: Config) -> Spec:
    """Our residual stream is theirs divided by the branches' factor, so no matrix has to change.

    Only norms read that stream, and they give the same results once their epsilon is scaled too.
    """
    for field in "residual_multiplier", "attention_multiplier", "logits_scaling":
        if not getattr(config, field) > 0:
            raise unsupported(field, getattr(config, field))
    spec = llama.like_llama(
        config,
        read_rope(config),
        embedding_scale=config.embedding_multiplier / config.residual_multiplier,
        attention_scales=[float(config.attention_multiplier)] * config.num_hidden_layers,
        mlp_bias=config.mlp_bias,
    )
    return replace(spec, norm_epsilon=spec.norm_epsilon / config.residual_multiplier**2)


def fold(stored: Readers, config: dict[str, Any]) -> Readers:
    """The final norm divides the logits, as the head may be the embedding too."""
    gain, divisor = stored["norm.weight"], config.get("logits_scaling", 1)
    return stored | {"norm.weight": lambda: gain().astype(np.float32) / divisor}


FAMILY = replace(
    llama.FAMILY, architectures=("GraniteForCausalLM", "GraniteModel"), describe=describe, fold=fold
)
