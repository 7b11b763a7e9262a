"""GPT-J: attention in parallel with the MLP, interleaved RoPE, and an LM head with a bias."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.config import ModelConfig, Rope
from trtgen.models.family import Family, HfConfig, activation, refuse, unsupported, usual_fields
from trtgen.models.head_bias import fold_head_bias, folded_names


def describe(hf_config: HfConfig) -> ModelConfig:
    refuse(hf_config, "tie_word_embeddings")  # The bias goes into the head's matrix.
    fields = usual_fields(hf_config)
    rotary = hf_config.rotary_dim
    if rotary not in range(2, fields["head_dim"] + 1, 2):
        raise unsupported("rotary_dim", rotary)
    return ModelConfig(
        **fields,
        block="parallel",
        norm="layer",
        norm_epsilon=hf_config.layer_norm_epsilon,
        rope=Rope([10_000 ** -(index / rotary) for index in range(0, rotary, 2)]),
        intermediate=hf_config.n_inner or 4 * hf_config.n_embd,
        activation=activation(hf_config, "activation_function"),
        mlp_bias=True,
    )


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Reorder the rows of the queries and keys from interleaved RoPE to our rotate-half layout.

    A score stays the same if the dimensions of its query and its key are permuted alike.
    """
    if ".qkv." not in name or config.rope is None:
        return tensor
    rotary = 2 * len(config.rope.frequencies)
    rows = np.arange(len(tensor)).reshape(3, config.heads, config.head_dim)
    rows[:2, :, :rotary] = rows[:2, :, np.r_[0:rotary:2, 1:rotary:2]]
    return tensor[rows.ravel()]


FAMILY = Family(
    architectures=("GPTJForCausalLM",),
    describe=describe,
    arrange=arrange,
    fold=lambda stored, hf_config: fold_head_bias(stored, "ln_f", "lm_head"),
    folded=folded_names("ln_f", "lm_head"),
    prefixes=("transformer.",),
    modules={
        "embedding": ["wte"],
        "layers.{}.attention_norm": ["h.{}.ln_1"],
        "layers.{}.qkv": [f"h.{{}}.attn.{part}_proj" for part in "qkv"],
        "layers.{}.out": ["h.{}.attn.out_proj"],
        "layers.{}.mlp_norm": ["h.{}.ln_1"],
        "layers.{}.up": ["h.{}.mlp.fc_in"],
        "layers.{}.down": ["h.{}.mlp.fc_out"],
        "final_norm": ["ln_f"],
        "head": ["lm_head"],
    },
)
