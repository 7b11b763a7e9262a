"""The vision encoder of Qwen3-VL and Qwen3.5, which takes an image at its own size."""

import numpy as np

from trtgen.errors import TrtgenError
from trtgen.models.encoders.config import CHANNELS, MAX_PATCHES, EncoderConfig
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
from trtgen.models.rope import read_rope

CLIP_MEAN = 0.48145466, 0.4578275, 0.40821073
CLIP_STD = 0.26862954, 0.26130258, 0.27577711
DEFAULT_SIZE = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}  # Both count pixels.
MAX_ASPECT_RATIO = 200  # transformers' processor refuses a longer image.

PROJECTIONS = "query", "key", "value"  # They are stored as one matrix.
LAYER = {"attention_norm": "norm1", "out": "attn.proj", "mlp_norm": "norm2"}
LAYER |= {"up": "mlp.linear_fc1", "down": "mlp.linear_fc2"} | dict.fromkeys(PROJECTIONS, "attn.qkv")
MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
MODULES = {
    "patches": "visual.patch_embed.proj",
    "positions": "visual.pos_embed",
    **in_layers("visual.blocks", LAYER),
    **{f"merger.{ours}": f"visual.merger.{theirs}" for ours, theirs in MERGER.items()},
    **{f"deepstack.{{}}.{n}": f"visual.deepstack_merger_list.{{}}.{MERGER[n]}" for n in MERGER},
}


def describe(hf_config: HfConfig, settings: Settings) -> EncoderConfig:
    vision = hf_config.vision_config
    patch_size = vision.patch_size
    merge_size = vision.spatial_merge_size
    require(vision, "in_channels", CHANNELS)
    require(vision, "spatial_merge_size", 1, 2, 4)
    require_settings(settings, patch_size=patch_size, merge_size=merge_size, do_resize=True)

    size = settings.get("size") or DEFAULT_SIZE
    min_pixels = settings.get("min_pixels") or size["shortest_edge"]
    max_pixels = settings.get("max_pixels") or size["longest_edge"]
    max_pixels = min(max_pixels, MAX_PATCHES * patch_size**2)
    # Rounding a small image's sides up, or a long one's width, can exceed the processor's limit.
    max_patches = max(max_pixels, 4 * min_pixels) // patch_size**2
    max_patches = min(max(max_patches, MAX_ASPECT_RATIO * merge_size**2), MAX_PATCHES)
    own_settings = {
        "size": {"shortest_edge": min_pixels, "longest_edge": max_pixels},
        "min_pixels": None,
        "max_pixels": None,
    }
    head_dim = vision.hidden_size // vision.num_heads
    has_deepstack = hf_config.model_type.startswith("qwen3_vl")
    return EncoderConfig(
        processor="qwen",
        processor_settings=settings | own_settings,
        image_token=hf_config.image_token_id,
        start_token=hf_config.vision_start_token_id,
        end_token=hf_config.vision_end_token_id,
        patch_size=patch_size,
        max_patches=max_patches,
        **pixel_fields(settings, image_mean=CLIP_MEAN, image_std=CLIP_STD),
        num_positions=vision.num_position_embeddings,
        rope_frequencies=axial_frequencies(vision, head_dim),
        layers=vision.depth,
        hidden=vision.hidden_size,
        heads=vision.num_heads,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        intermediate=vision.intermediate_size,
        activation=activation(vision, "hidden_act"),
        norm_epsilon=1e-6,
        merge_size=merge_size,
        merger="mlp",
        output_size=vision.out_hidden_size,
        deepstack_layers=_deepstack_layers(vision) if has_deepstack else [],
        mrope_axes=_mrope_axes(
            hf_config.text_config, [24, 20, 20] if has_deepstack else [11, 11, 10]
        ),
    )


def weight(name: str, read: Read, config: EncoderConfig) -> Floats:
    tensor = read(stored_name(name, MODULES))
    module = name.split(".")[-2]
    if name == "patches.weight":  # It is made for several frames, and an image fills all alike.
        require_shape(tensor, config.hidden, CHANNELS, None, config.patch_size, config.patch_size)
        return np.asarray(tensor.sum(axis=2).reshape(config.hidden, -1))
    if module in PROJECTIONS:
        return np.split(tensor, len(PROJECTIONS))[PROJECTIONS.index(module)]
    return tensor


def _deepstack_layers(vision: HfConfig) -> list[int]:
    layers = list(vision.deepstack_visual_indexes)
    if layers != sorted(set(layers) & set(range(vision.depth))):
        raise TrtgenError(f"Its deepstack_visual_indexes are {layers!r:.80}.")
    return layers


def _mrope_axes(text: HfConfig, default_sections: list[int]) -> list[int]:
    """Return the M-RoPE axis of each RoPE frequency.

    The three axes take turns, until the rows and the columns have had their sections.
    """
    rope = read_rope(text, partial=True)
    if rope.threshold:
        raise TrtgenError("Its text model has LongRoPE.")
    sections = text.rope_parameters.get("mrope_section", default_sections)
    indices = range(len(rope.frequencies))
    return [index % 3 if index // 3 < sections[index % 3] else 0 for index in indices]


FAMILY = EncoderFamily(describe=describe, weight=weight)
