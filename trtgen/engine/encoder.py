"""The vision encoder in an engine folder. It has its own file, and is never quantized."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trtgen.engine.convert import is_finite
from trtgen.engine.weights import TensorFile, offsets_of
from trtgen.errors import TrtgenError
from trtgen.graph.builder import DType
from trtgen.graph.encoder import encoder_tensors
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.encoders.checkpoint import EncoderCheckpoint, has_encoder
from trtgen.models.encoders.config import EncoderConfig
from trtgen.models.quantized.arrays import Floats, cast
from trtgen.reporting import log, progress

ENCODER_WEIGHTS = "encoder.bin"


def write_encoder(data: Path, checkpoint: Checkpoint, dtype: DType) -> EncoderConfig | None:
    """Write the checkpoint's encoder, if it has one. One that we cannot run is left out."""
    if not has_encoder(checkpoint):
        return None
    try:
        encoder = EncoderCheckpoint(checkpoint)
        _write_weights(data / ENCODER_WEIGHTS, encoder, dtype)
    except TrtgenError as error:
        (data / ENCODER_WEIGHTS).unlink(missing_ok=True)
        log.warning(f"The engine takes no images, as its vision encoder is left out. {error}")
        return None
    return encoder.config


def open_encoder(
    data: Path, config: EncoderConfig, dtype: DType, checksums: dict[str, list[str]]
) -> TensorFile:
    tensors = encoder_tensors(config, dtype)
    return TensorFile(data / ENCODER_WEIGHTS, tensors, checksums.get(ENCODER_WEIGHTS))


def as_stored(name: str, values: Floats, dtype: DType) -> NDArray[Any]:
    """Convert one of the encoder's weights, and refuse values that `dtype` cannot hold."""
    stored = cast(values, dtype)
    if not is_finite(stored):
        if not is_finite(values):
            raise TrtgenError(f"Its {name} holds NaN or infinity.")
        raise TrtgenError(f"Its {name} overflows {dtype}. Build with dtype bfloat16.")
    return stored


def _write_weights(path: Path, encoder: EncoderCheckpoint, dtype: DType) -> None:
    tensors = encoder_tensors(encoder.config, dtype)
    offsets, _ = offsets_of(tensors)
    with path.open("wb") as file:
        for name in progress(tensors, "Writing the vision encoder", len(tensors)):
            file.seek(offsets[name])
            file.write(as_stored(name, encoder.read(name), tensors[name].dtype).tobytes())
