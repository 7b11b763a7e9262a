"""The kernels for images in NumPy. The CPU executor runs these, and the GPU's must agree."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.config import ModelConfig

Floats = NDArray[np.float32]
Lookup = Callable[[str], NDArray[Any]]

TILE_PATCHES = 1024  # Attending for this many patches at a time bounds the memory.


@np.errstate(all="ignore")  # The sampler reports what is not finite.
def attend_within_crop(query: Floats, key: Floats, value: Floats, scale: float) -> Floats:
    """Let each patch attend to all. Each array is [patches, heads, head_dim]."""
    out = np.empty_like(query)
    for head in range(query.shape[1]):
        for start in range(0, len(query), TILE_PATCHES):
            tile = slice(start, start + TILE_PATCHES)
            scores = (query[tile, head] * np.float32(scale)) @ key[:, head].T
            scores -= scores.max(axis=1, keepdims=True)
            weights = np.exp(scores, out=scores)
            out[tile, head] = weights @ value[:, head] / weights.sum(axis=1, keepdims=True)
    return out


@np.errstate(all="ignore")
def insert_features(config: ModelConfig, find: Lookup, features: str, adds: bool) -> None:
    """Replace the hidden states of images' tokens by their features, or add the features."""
    output = find("output")
    feature_rows = find("feature_rows")[: len(output)]
    (tokens,) = feature_rows.nonzero()
    x = find(features)[feature_rows[tokens] - 1].astype(np.float32)
    if adds:
        x += output[tokens]
    output[tokens] = x
    if config.layer_input and not adds:
        find("embedded")[tokens] = x
    gain = find("next.attention_norm.weight").astype(np.float32)
    gain += config.norm_gain == "one_plus_weight"
    deviation = np.sqrt((x * x).mean(axis=1, keepdims=True) + config.norm_epsilon)
    find("normed")[tokens] = x / deviation * gain


def fill_mrope_rows(
    cos_sin: Floats, positions: NDArray[np.int32], mrope_axes: NDArray[np.int32]
) -> None:
    """Give each token a spare row of the RoPE table. `positions` is [tokens, 3]."""
    axes = mrope_axes[:-1]
    first_spare = mrope_axes[-1]
    rows = cos_sin[positions[:, axes], np.arange(len(axes))]
    cos_sin[first_spare : first_spare + len(rows)] = rows
