"""New values for a vision encoder's weights. They are converted on the host, as in a build."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from trtgen.engine.encoder import as_stored
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.graph.builder import DType
from trtgen.graph.encoder import encoder_tensors
from trtgen.models.encoders.checkpoint import FAMILIES_BY_PROCESSOR
from trtgen.models.encoders.config import EncoderConfig
from trtgen.models.encoders.family import usual_name
from trtgen.models.quantized.arrays import Floats, cast
from trtgen.models.state_dict import Tensor, as_numpy


class _NotGiven(Exception):
    """A weight needs a tensor that the update lacks."""


def convert_encoder_update(
    tensors: Mapping[str, Tensor], config: EncoderConfig, dtype: DType
) -> dict[str, NDArray[Any]]:
    """Return each of the encoder's weights that the tensors make up, or refuse a wrong tensor."""
    given_names = {usual_name(name.removeprefix("model.")): name for name in tensors}
    family = FAMILIES_BY_PROCESSOR[config.processor]
    unused = dict.fromkeys(tensors)
    sources: list[str] = []  # The current weight has read these tensors.

    def read(name: str) -> Floats:
        if name not in given_names:
            raise _NotGiven
        sources.append(given_names[name])
        return cast(as_numpy(tensors[given_names[name]]))

    weights = {}
    for name, stored in encoder_tensors(config, dtype).items():
        sources.clear()
        try:
            values = family.weight(name, read, config)
            if values.shape != stored.shape:
                raise ValueError(f"It must be {list(stored.shape)}, not {list(values.shape)}.")
            weights[name] = as_stored(name, values, stored.dtype)
        except _NotGiven:
            continue
        except (ValueError, TrtgenError) as error:
            raise ArgumentError(
                f"{', '.join(sources)} does not fit the vision encoder's {name}. {error}"
            ) from None
        for source in sources:
            unused.pop(source, None)
    if unused:
        raise ArgumentError(
            f"The vision encoder has no tensor {next(iter(unused))!r:.200}, or needs it together "
            "with others. Use the names of the model's state dict in transformers."
        )
    return weights
