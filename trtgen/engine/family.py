"""Finding an engine's model family, which knows the names and layouts of its checkpoints."""

from typing import Any

from trtgen.engine.manifest import Manifest
from trtgen.errors import TrtgenError
from trtgen.models import source
from trtgen.models.catalog import FAMILIES
from trtgen.models.family import Family


def family_of(manifest: Manifest) -> Family:
    """Return the family. Older manifests do not name it, so their checkpoint's config is read."""
    try:
        return FAMILIES[manifest.model_type or hf_config_of(manifest)["model_type"]]
    except (KeyError, TrtgenError) as error:
        raise TrtgenError(
            f"The model type of the engine for {manifest.source} is unknown, so trtgen cannot "
            "match tensors to its weights by name. Build the engine again."
        ) from error


def hf_config_of(manifest: Manifest) -> dict[str, Any]:
    """Read the config.json of an engine's checkpoint, or that of an adapter's base."""
    checkpoint = manifest.source
    base = source.base_name(source.locate(checkpoint, source.CONFIGS)) or checkpoint
    return source.read_json(source.locate(base, source.CONFIGS) / source.CONFIG)
