"""OPT. The 350M model has its norms after each branch, and a narrower embedding."""

from typing import Any

from numpy.typing import NDArray

from trtgen.models.config import ModelConfig
from trtgen.models.family import Family, HfConfig, activation, usual_fields


def describe(hf_config: HfConfig) -> ModelConfig:
    width = hf_config.word_embed_proj_dim
    return ModelConfig(
        **usual_fields(hf_config),
        embedding_width=None if width == hf_config.hidden_size else width,
        block="pre_norm" if hf_config.do_layer_norm_before else "post_norm",
        norm="layer",
        norm_epsilon=1e-5,
        norm_gain="weight" if hf_config.layer_norm_elementwise_affine else "none",
        final_norm=hf_config.do_layer_norm_before and not hf_config._remove_final_layer_norm,
        qkv_bias=hf_config.enable_bias,
        out_bias=hf_config.enable_bias,
        intermediate=hf_config.ffn_dim,
        activation=activation(hf_config, "activation_function"),
        mlp_bias=hf_config.enable_bias,
    )


def arrange(name: str, tensor: NDArray[Any], config: ModelConfig) -> NDArray[Any]:
    """Drop the first two rows of the position embedding, as OPT's positions start at row 2."""
    return tensor[2:] if name == "position_embedding.weight" else tensor


FAMILY = Family(
    architectures=("OPTForCausalLM", "OPTModel"),
    describe=describe,
    arrange=arrange,
    prefixes=("model.decoder.", "decoder."),
    modules={
        "embedding": ["embed_tokens"],
        "position_embedding": ["embed_positions"],
        "project_in": ["project_in"],
        "layers.{}.attention_norm": ["layers.{}.self_attn_layer_norm"],
        "layers.{}.qkv": [f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
        "layers.{}.out": ["layers.{}.self_attn.out_proj"],
        "layers.{}.mlp_norm": ["layers.{}.final_layer_norm"],
        "layers.{}.up": ["layers.{}.fc1"],
        "layers.{}.down": ["layers.{}.fc2"],
        "final_norm": ["final_layer_norm"],
        "project_out": ["project_out"],
        "head": ["lm_head"],
    },
)
