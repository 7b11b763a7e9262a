"""How the weights, the cache and the rotary tables lie in the memory that a graph is bound to."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.builder import FLOAT32, DType
from trtgen.graph.shapes import Buckets
from trtgen.models.spec import Spec

UPDATED = ".updated"  # ends the name of an output that shares its input's address


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def weight_layouts(spec: Spec, dtype: DType) -> dict[str, Layout]:
    """Each weight in the form that TensorRT uses without first copying it on every step."""
    layouts = {}
    for name, shape in spec.weight_shapes().items():
        if len(shape) == 1:
            layouts[name] = Layout(FLOAT32, (1, *shape))
        elif name in ("embedding.weight", "head.weight"):  # padded with rows of zeros
            layouts[name] = Layout(dtype, (-(-spec.vocabulary // 64) * 64, spec.hidden))
        else:
            layouts[name] = Layout(dtype, shape)
    return layouts


def cache_names(layer: int) -> tuple[str, str]:
    return f"layers.{layer}.keys", f"layers.{layer}.values"


def cache_planes(spec: Spec) -> list[str]:
    """The graph's cache inputs, in the order of the cache's first axis."""
    return [name for layer in range(spec.layers) for name in cache_names(layer)]


def cache_shape(spec: Spec, buckets: Buckets) -> tuple[int, int, int, int, int]:
    """[planes, rows, heads, positions, dim], but the planes of values swap the last two axes."""
    return 2 * spec.layers, buckets.max_batch, spec.kv_heads, buckets.capacity, spec.head_dim


def rotary_tables(spec: Spec, capacity: int) -> dict[str, NDArray[np.float32]]:
    """Cosines and sines by position. The sines carry the signs of the rotation."""
    if spec.rope_frequencies is None:
        return {}
    angles = np.outer(np.arange(capacity), spec.rope_frequencies)
    cos, sin = spec.rope_amplitude * np.cos(angles), spec.rope_amplitude * np.sin(angles)
    return {
        "cos": np.hstack([cos, cos], dtype=np.float32),
        "sin": np.hstack([-sin, sin], dtype=np.float32),
    }
