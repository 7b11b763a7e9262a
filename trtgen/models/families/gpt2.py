"""GPT-2."""

from typing import Any

from numpy.typing import NDArray

from trtgen.models.family import Config, Family, activation, refuse
from trtgen.models.spec import Spec


def describe(config: Config) -> Spec:
    refuse(config, "add_cross_attention", "pruned_heads")
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    by_layer = getattr(config, "scale_attn_by_inverse_layer_idx", False)
    return Spec(
        vocabulary=config.vocab_size,
        max_positions=config.n_positions,
        layers=config.n_layer,
        hidden=config.n_embd,
        intermediate=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        activation=activation(config, "activation_function"),
        attention_scales=[scale / (n + 1 if by_layer else 1) for n in range(config.n_layer)],
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied=config.tie_word_embeddings,
    )


def arrange(name: str, tensor: NDArray[Any], spec: Spec) -> NDArray[Any]:
    """The layers store their matrices as [in, out]."""
    return tensor.T if name.startswith("layers.") else tensor


FAMILY = Family(
    architectures=("GPT2LMHeadModel", "GPT2Model"),
    describe=describe,
    arrange=arrange,
    fan_in_fan_out=True,
    prefixes=("transformer.",),
    modules={
        "embedding": ["wte"],
        "position_embedding": ["wpe"],
        "layers.{}.attention_norm": ["h.{}.ln_1"],
        "layers.{}.qkv": ["h.{}.attn.c_attn"],
        "layers.{}.out": ["h.{}.attn.c_proj"],
        "layers.{}.mlp_norm": ["h.{}.ln_2"],
        "layers.{}.up": ["h.{}.mlp.c_fc"],
        "layers.{}.down": ["h.{}.mlp.c_proj"],
        "final_norm": ["ln_f"],
        "head": ["lm_head"],
    },
)
