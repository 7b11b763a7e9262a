"""The vision encoder of Gemma 4. It scales each image to about the same number of patches."""

import numpy as np

from trtgen.errors import TrtgenError
from trtgen.models.encoders.config import CHANNELS, EncoderConfig
from trtgen.models.encoders.family import (
    EncoderFamily,
    Floats,
    Read,
    Settings,
    axial_frequencies,
    in_layers,
    pixel_fields,
    require_settings,
    stored_name,
)
from trtgen.models.family import HfConfig, activation, require, require_shape

DEFAULT_TOKENS = 280
LIMITS = "input_min", "input_max", "output_min", "output_max"
LAYER = {
    "attention_norm": "input_layernorm",
    **{part: f"self_attn.{part[0]}_proj.linear" for part in ("query", "key", "value", "out")},
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    **{part: f"mlp.{part}_proj.linear" for part in ("gate", "up", "down")},
    "mlp_output_norm": "post_feedforward_layernorm",
}
MODULES = {
    "patches": "vision_tower.patch_embedder.input_proj",
    **in_layers("vision_tower.encoder.layers", LAYER),
    "merger.down": "embed_vision.embedding_projection",
}


def describe(hf_config: HfConfig, settings: Settings) -> EncoderConfig:
    vision = hf_config.vision_config
    text = hf_config.text_config
    merge_size = vision.pooling_kernel_size
    sizes = {"patch_size": vision.patch_size, "pooling_kernel_size": merge_size}
    require(vision, "num_key_value_heads", vision.num_attention_heads)
    require_settings(settings, do_resize=True, **sizes)
    max_tokens = settings.get("max_soft_tokens") or DEFAULT_TOKENS
    if max_tokens * merge_size > vision.position_embedding_size:
        raise TrtgenError(f"Its position embeddings are too few for {max_tokens} tokens in a row.")
    pixels = pixel_fields(settings, do_normalize=False, image_mean=0, image_std=1)
    return EncoderConfig(
        processor="gemma4",
        processor_settings=settings | sizes,
        image_token=hf_config.image_token_id,
        start_token=hf_config.boi_token_id,
        end_token=hf_config.eoi_token_id,
        patch_size=vision.patch_size,
        max_patches=max_tokens * merge_size**2,
        fixed_size=True,
        # The model itself then stretches the range from 0 to 1 to that from -1 to 1.
        pixel_scale=[2 * scale for scale in pixels["pixel_scale"]],
        pixel_shift=[2 * shift - 1 for shift in pixels["pixel_shift"]],
        num_positions=2 * vision.position_embedding_size,
        rope_frequencies=axial_frequencies(vision, vision.head_dim),
        layers=vision.num_hidden_layers,
        hidden=vision.hidden_size,
        heads=vision.num_attention_heads,
        head_dim=vision.head_dim,
        attention_scale=1.0,
        intermediate=vision.intermediate_size,
        activation=activation(vision, "hidden_activation"),
        gated=True,
        norm="rms",
        norm_epsilon=vision.rms_norm_eps,
        bias=False,
        qkv_norm=True,
        sandwich=True,
        clipped=vision.use_clipped_linears,
        final_norm=False,
        merge_size=merge_size,
        merger="average",
        standardized=vision.standardize,
        output_size=text.hidden_size,
        bidirectional="sliding" if text.use_bidirectional_attention == "vision" else "none",
        filler_token=text.pad_token_id or 0,  # The per-layer embeddings are this token's.
    )


def weight(name: str, read: Read, config: EncoderConfig) -> Floats:
    if name.startswith("merger.average"):
        return _average_vector(name, read, config)
    if name == "positions.weight":
        table = read("vision_tower.patch_embedder.position_embedding_table")
        require_shape(table, 2, None, config.hidden)
        return table.reshape(-1, config.hidden)
    stored = stored_name(name, MODULES)
    if name.endswith(".limits"):
        module = stored.removesuffix(".linear.limits")
        limits = np.array([read(f"{module}.{limit}").item() for limit in LIMITS], np.float32)
        return np.nan_to_num(limits, nan=np.nan)  # An infinite limit becomes the largest number.
    tensor = read(stored)
    if name == "patches.weight":  # The checkpoint's patches have the channels last.
        return tensor.reshape(config.hidden, -1, CHANNELS).swapaxes(1, 2).reshape(tensor.shape)
    if name.split(".")[-2] in ("query", "key", "query_norm", "key_norm"):
        return _in_our_rope_order(tensor, config.head_dim)
    return tensor


def _average_vector(name: str, read: Read, config: EncoderConfig) -> Floats:
    """The average is multiplied by the root of its width, and then may be standardized."""
    ones = np.ones(config.hidden, np.float32)
    scale = read("vision_tower.std_scale") if config.standardized else ones
    if name == "merger.average.weight":
        return scale * np.float32(config.hidden**0.5)
    if name == "merger.average.bias":
        return -scale * (read("vision_tower.std_bias") if config.standardized else 0)
    return ones


def _in_our_rope_order(tensor: Floats, head_dim: int) -> Floats:
    """Reorder the rows of the queries or keys from the checkpoint's RoPE layout to ours.

    The checkpoint's head has a half for columns and then one for rows, and each half has its own
    pairs. Our pairs span the head, and those for rows come first. Queries and keys are permuted
    alike, so the scores stay the same.
    """
    quarters = tensor.reshape(len(tensor) // head_dim, 4, -1)
    return quarters[:, [2, 0, 3, 1]].reshape(tensor.shape)


FAMILY = EncoderFamily(describe=describe, weight=weight)
