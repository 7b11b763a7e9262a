"""What a family of vision encoders tells us about its checkpoints."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.encoders.config import CHANNELS, EncoderConfig
from trtgen.models.family import Family, HfConfig

Floats = NDArray[np.float32]
Read = Callable[[str], Floats]  # It reads a stored tensor by its name, without "model.".
Settings = dict[str, Any]  # The content of preprocessor_config.json.

NEVER_IN_ENCODER = ("mtp", "audio_tower", "embed_audio")  # They lie outside the text model too.


@dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    describe: Callable[[HfConfig, Settings], EncoderConfig]
    # This computes the weight that has one of our names from the stored tensors.
    weight: Callable[[str, Read, EncoderConfig], Floats]


def in_vision_encoder(name: str, family: Family) -> bool:
    """Tell whether a tensor or module, under transformers' name, belongs to the vision encoder."""
    name = name.removeprefix("model.")
    return name.startswith(family.other_modules) and not name.startswith(NEVER_IN_ENCODER)


def usual_name(name: str) -> str:
    """Remove the extra level that the names of Gemma 3's published checkpoints have."""
    return name.replace("vision_tower.vision_model.", "vision_tower.")


def stored_name(name: str, modules: Mapping[str, str]) -> str:
    """Translate one of our names. In `modules`, {} stands for a number on both sides."""
    module, kind = name.rsplit(".", 1)
    numbers = re.findall(r"\d+", module)
    return modules[re.sub(r"\d+", "{}", module)].format(*numbers) + f".{kind}"


def in_layers(stored_prefix: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {f"layers.{{}}.{ours}": f"{stored_prefix}.{{}}.{modules[ours]}" for ours in modules}


def pixel_fields(settings: Settings, **defaults: Any) -> dict[str, Any]:
    """Fold an image processor's rescaling and normalizing into a scale and a shift."""
    given = {name: value for name, value in settings.items() if value is not None}
    values = (
        {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True} | defaults | given
    )
    factor = values["rescale_factor"] if values["do_rescale"] else 1
    mean = np.broadcast_to(values["image_mean"] if values["do_normalize"] else 0, CHANNELS)
    deviation = np.broadcast_to(values["image_std"] if values["do_normalize"] else 1, CHANNELS)
    return {
        "pixel_scale": (factor / deviation).tolist(),
        "pixel_shift": (-mean / deviation).tolist(),
    }


def axial_frequencies(vision: HfConfig, head_dim: int) -> list[float]:
    """Return the RoPE frequencies of one axis, which rotates half of each head."""
    rope = getattr(vision, "rope_parameters", None) or {"rope_theta": 10000}
    if rope.get("rope_type") not in (None, "axial", "default") or head_dim % 4:
        raise TrtgenError(f"Its RoPE is {rope!r:.200}, for heads of {head_dim} dimensions.")
    exponents = np.arange(0, head_dim // 2, 2) / (head_dim // 2)
    return list(map(float, float(rope["rope_theta"]) ** -exponents))


def require_settings(settings: Settings, **values: Any) -> None:
    """Refuse an image processor that sets any of these to another value."""
    for name, value in values.items():
        if settings.get(name) not in (None, value):
            raise TrtgenError(f"Its image processor sets {name} to {settings[name]!r:.80}.")
