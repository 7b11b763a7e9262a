"""LoRA's delta in NumPy. The CPU executor runs this, and the kernels are tested against it."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.calls import Lora
from trtgen.kernels.lora.tiles import TILE_WORDS

Floats = NDArray[np.float32]


def lora_delta(lora: Lora, x: Floats, arrays: Mapping[str, NDArray[Any]]) -> Floats:
    """Compute `B @ (A @ x)` for each token, with the adapter that its tile gives it."""
    if "gain" in arrays:
        deviation = np.sqrt((x * x).mean(axis=1, keepdims=True) + lora.norm_epsilon)
        x = x / deviation * (arrays["gain"].astype(np.float32) + lora.gain_offset)

    tiles = arrays["tiles"].reshape(-1, TILE_WORDS)
    delta = np.zeros((len(x), sum(lora.segments)), np.float32)
    for first_page, num_pages, *numbers in tiles[tiles[:, 1] > 0].tolist():
        rows = [number - 1 for number in numbers if number]
        pages = slice(first_page, first_page + num_pages)
        for segment, (start, end) in enumerate(pairwise([0, *accumulate(lora.segments)])):
            a = arrays["a"][pages, segment].reshape(-1, lora.in_features)
            b = arrays["b"][pages, :, start:end].reshape(-1, end - start)
            shrunk = np.einsum("mk,rk->mr", x[rows], a.astype(np.float32, copy=False))
            # `@` would start a thread pool, which competes with ONNX Runtime's.
            delta[rows, start:end] = np.einsum(
                "mr,rn->mn", shrunk, b.astype(np.float32, copy=False)
            )
    return delta
