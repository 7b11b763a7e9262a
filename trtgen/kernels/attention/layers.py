"""What attention takes from the spec for each layer."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.models.spec import Spec

NO_WINDOW = 2**30


class Layer(NamedTuple):
    scale: float
    window: int  # the positions that a query sees, with its own
    rope: str  # the name of its angles


def layers_of(spec: Spec) -> list[Layer]:
    rope = "sliding_rope" if spec.sliding_rope else "rope"
    return [
        Layer(scale, spec.sliding_window or NO_WINDOW, rope)
        if index in spec.sliding_layers
        else Layer(scale, NO_WINDOW, "rope")
        for index, scale in enumerate(spec.attention_scales)
    ]


def rotary_angles(spec: Spec, max_context: int) -> dict[str, NDArray[np.float32]]:
    """Cosines and sines by position, and then those for long sequences, if they differ."""
    tables = {}
    for name, rope in spec.ropes.items():
        sets = [rope.frequencies, rope.long_frequencies if rope.threshold else rope.frequencies]
        sets = sets[: 1 + (spec.stable_length < max_context)]
        angles = np.vstack([np.outer(np.arange(max_context), np.array(each)) for each in sets])
        angles = (angles - np.rint(angles / (2 * np.pi)) * (2 * np.pi)).astype(np.float32)
        tables[name] = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(rope.amplitude)
    return tables
