"""Finding an engine's model family, which knows the names and layouts of its checkpoints."""

from trtgen.engine.folder import Engine
from trtgen.errors import TrtgenError
from trtgen.models import source
from trtgen.models.catalog import FAMILIES
from trtgen.models.family import Family


def family_of(engine: Engine) -> Family:
    """Return the family. Older manifests do not name it, so their checkpoint's config is read."""
    manifest = engine.manifest
    try:
        return FAMILIES[manifest.model_type or _model_type_of(manifest.source)]
    except (KeyError, TrtgenError) as error:
        raise TrtgenError(
            f"The model type of {engine.folder} is unknown, so trtgen cannot match tensors to its "
            "weights by name. Build the engine again."
        ) from error


def _model_type_of(checkpoint: str) -> str:
    base = source.base_name(source.locate(checkpoint, source.CONFIGS)) or checkpoint
    return str(source.read_json(source.locate(base, source.CONFIGS) / source.CONFIG)["model_type"])
