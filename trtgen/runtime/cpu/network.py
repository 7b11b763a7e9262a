"""What the CPU executor asks of a model."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import Buckets, Shape

Inputs = Mapping[str, NDArray[np.int64]]


class Network(Protocol):
    """A model with its cache."""

    buckets: Buckets
    vocabulary: int
    outputs: dict[str, NDArray[np.float32]]  # flat

    def run(self, shape: Shape, inputs: Inputs) -> None:
        """Fill the cache and the outputs. A shape always comes with the same input arrays."""

    def move(self, source: int, target: int, length: int) -> None:
        """Copy `length` positions of a row's cache, and zero the rest of the target's."""
