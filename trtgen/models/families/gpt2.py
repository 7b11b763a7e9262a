"""GPT-2."""

from typing import Any

from numpy.typing import NDArray

from trtgen.models.config import ModelConfig
from trtgen.models.family import Family, HfConfig, activation, refuse


def describe(hf_config: HfConfig) -> ModelConfig:
    refuse(hf_config, "add_cross_attention", "pruned_heads")
    head_dim = hf_config.n_embd // hf_config.n_head
    scale = head_dim**-0.5 if hf_config.scale_attn_weights else 1.0
    by_layer = getattr(hf_config, "scale_attn_by_inverse_layer_idx", False)
    return ModelConfig(
        vocabulary=hf_config.vocab_size,
        max_positions=hf_config.n_positions,
        layers=hf_config.n_layer,
        hidden=hf_config.n_embd,
        intermediate=hf_config.n_inner or 4 * hf_config.n_embd,
        heads=hf_config.n_head,
        kv_heads=hf_config.n_head,
        head_dim=head_dim,
        norm="layer",
        norm_epsilon=hf_config.layer_norm_epsilon,
        activation=activation(hf_config, "activation_function"),
        attention_scales=[scale / (n + 1 if by_layer else 1) for n in range(hf_config.n_layer)],
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied=hf_config.tie_word_embeddings,
    )


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Transpose the layers' matrices, which the checkpoint stores as [in, out]."""
    return tensor.T if name.startswith("layers.") and tensor.ndim == 2 else tensor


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
