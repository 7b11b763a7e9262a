"""SigLIP, which takes squares of one size. Idefics3 and Gemma 3 each put a merger behind it."""

from typing import Any

import numpy as np

from trtgen.errors import TrtgenError
from trtgen.models.encoders.config import CHANNELS, EncoderConfig
from trtgen.models.encoders.family import (
    EncoderFamily,
    Floats,
    Read,
    Settings,
    in_layers,
    pixel_fields,
    require_settings,
    stored_name,
)
from trtgen.models.family import HfConfig, activation, require, require_shape

LAYER = {
    "attention_norm": "layer_norm1",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
MODULES = {
    "patches": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding",
    **in_layers("encoder.layers", LAYER),
    "merger.norm": "post_layernorm",
}


def describe_idefics3(hf_config: HfConfig, settings: Settings) -> EncoderConfig:
    crop_size = {"longest_edge": hf_config.vision_config.image_size}
    require_settings(settings, max_image_size=crop_size)
    return _like_siglip(
        hf_config,
        settings | {"max_image_size": crop_size},
        processor="idefics3",
        merge_size=hf_config.scale_factor,
        merger="linear",
    )


def idefics3_weight(name: str, read: Read, config: EncoderConfig) -> Floats:
    if name == "merger.down.weight":
        return read("connector.modality_projection.proj.weight")
    return _siglip_weight("vision_model", name, read, config)


def describe_gemma3(hf_config: HfConfig, settings: Settings) -> EncoderConfig:
    """Like transformers' processor by default, we cut no further crops out of an image."""
    vision = hf_config.vision_config
    size = {"height": vision.image_size, "width": vision.image_size}
    require(vision, "model_type", "siglip_vision_model")
    require_settings(settings, size=size, do_resize=True, do_pan_and_scan=False)
    tokens_per_side = int(hf_config.mm_tokens_per_image**0.5)
    return _like_siglip(
        hf_config,
        settings | {"size": size},
        processor="gemma3",
        start_token=hf_config.boi_token_index,
        end_token=hf_config.eoi_token_index,
        merge_size=vision.image_size // vision.patch_size // tokens_per_side,
        merger="average",
        bidirectional="all",
        filler_token=0,  # The image token may lie outside the embedding's table.
    )


def gemma3_weight(name: str, read: Read, config: EncoderConfig) -> Floats:
    match name:
        case "merger.average.weight":
            return np.ones(config.hidden, np.float32)
        case "merger.average.bias":
            return np.zeros(config.hidden, np.float32)
        case "merger.average_norm.weight":
            return 1 + read("multi_modal_projector.mm_soft_emb_norm.weight")
        case "merger.down.weight":
            return read("multi_modal_projector.mm_input_projection_weight").T
    return _siglip_weight("vision_tower", name, read, config)


def _like_siglip(hf_config: HfConfig, settings: Settings, **fields: Any) -> EncoderConfig:
    vision = hf_config.vision_config
    require(vision, "num_channels", CHANNELS)
    if vision.image_size % (vision.patch_size * fields["merge_size"]):
        raise TrtgenError(f"Its image_size of {vision.image_size} is no whole number of tokens.")
    num_patches = (vision.image_size // vision.patch_size) ** 2
    head_dim = vision.hidden_size // vision.num_attention_heads
    return EncoderConfig(
        processor_settings=settings,
        image_token=hf_config.image_token_id,
        patch_size=vision.patch_size,
        max_patches=num_patches,
        fixed_size=True,
        **pixel_fields(settings, image_mean=0.5, image_std=0.5),
        num_positions=num_patches,
        layers=vision.num_hidden_layers,
        hidden=vision.hidden_size,
        heads=vision.num_attention_heads,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        intermediate=vision.intermediate_size,
        activation=activation(vision, "hidden_act"),
        norm_epsilon=vision.layer_norm_eps,
        output_size=hf_config.text_config.hidden_size,
        **fields,
    )


def _siglip_weight(prefix: str, name: str, read: Read, config: EncoderConfig) -> Floats:
    tensor = read(f"{prefix}.{stored_name(name, MODULES)}")
    if name == "patches.weight":
        require_shape(tensor, config.hidden, CHANNELS, config.patch_size, config.patch_size)
        return tensor.reshape(config.hidden, -1)
    return tensor


IDEFICS3 = EncoderFamily(describe=describe_idefics3, weight=idefics3_weight)
GEMMA3 = EncoderFamily(describe=describe_gemma3, weight=gemma3_weight)
