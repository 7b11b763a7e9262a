"""Finding a checkpoint's vision encoder, and reading its weights."""

from pathlib import Path
from typing import Any

import numpy as np

from trtgen.child import with_transformers
from trtgen.errors import TrtgenError
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.encoders import gemma4, qwen, siglip
from trtgen.models.encoders.config import EncoderConfig
from trtgen.models.encoders.family import Floats, Settings, usual_name
from trtgen.models.source import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG, read_json

FAMILIES = {
    "gemma3": siglip.GEMMA3,
    "gemma4": gemma4.FAMILY,
    "idefics3": siglip.IDEFICS3,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), qwen.FAMILY),
}
# A manifest names only the processor. Except for Qwen's, that is the model's type.
FAMILIES_BY_PROCESSOR = FAMILIES | {"qwen": qwen.FAMILY}


class EncoderCheckpoint:
    """A checkpoint's vision encoder. One that trtgen cannot run raises a `TrtgenError`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = _processor_settings(checkpoint.folder)
        if settings is None:
            raise TrtgenError(f"The checkpoint has no {IMAGE_PROCESSOR_CONFIG}.")
        self._family = FAMILIES[checkpoint.hf_config["model_type"]]
        self.config: EncoderConfig = with_transformers(_describe, checkpoint.hf_config, settings)
        if self.config.output_size != checkpoint.config.hidden:
            raise TrtgenError("Its features do not have the width of the text model.")
        if len(self.config.deepstack_layers) > checkpoint.config.layers:
            raise TrtgenError("It has features for more layers than the text model has.")
        self._stored = {usual_name(name): read for name, read in checkpoint.stored.items()}
        if checkpoint.adapter:
            self._stored = checkpoint.adapter.merged_encoder(self._stored, checkpoint.family)
        self._shapes = self.config.weight_shapes()

    def read(self, name: str) -> Floats:
        try:
            tensor = self._family.weight(name, self._read_stored, self.config)
        except ValueError as error:
            raise TrtgenError(f"The sizes in config.json do not fit its {name}.") from error
        if tensor.shape != self._shapes[name]:
            raise TrtgenError(f"The sizes in config.json do not fit its {name}.")
        return tensor

    def _read_stored(self, name: str) -> Floats:
        if name not in self._stored:
            raise TrtgenError(f"The checkpoint lacks the tensor {name}.")
        return self._stored[name]().astype(np.float32)


def has_encoder(checkpoint: Checkpoint) -> bool:
    """Tell whether the checkpoint's config names a vision encoder of a family that we know."""
    hf_config = checkpoint.hf_config
    return hf_config["model_type"] in FAMILIES and bool(hf_config.get("vision_config"))


def _processor_settings(folder: Path) -> Settings | None:
    """Read the settings of the checkpoint's image processor.

    As in transformers, the settings within the processor's own file win.
    """
    if (folder / PROCESSOR_CONFIG).exists():
        nested = read_json(folder / PROCESSOR_CONFIG).get("image_processor")
        if isinstance(nested, dict):
            return nested
    path = folder / IMAGE_PROCESSOR_CONFIG
    return read_json(path) if path.exists() else None


def _describe(hf_config: dict[str, Any], settings: Settings) -> EncoderConfig:
    from transformers import CONFIG_MAPPING

    parsed = CONFIG_MAPPING[hf_config["model_type"]].from_dict(dict(hf_config))
    try:
        return FAMILIES[hf_config["model_type"]].describe(parsed, settings)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise TrtgenError(f"Its config or its image processor's is not valid: {error!r}") from error
