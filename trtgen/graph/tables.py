"""The pieces' inputs that are computed from the weights at load."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.graph import int8
from trtgen.graph.inputs import Precision
from trtgen.graph.packing import INT8, Packing
from trtgen.models.config import ModelConfig

Tables = dict[str, NDArray[np.float32]]

WIDEST_LATE_NORM = 2048


def norms_late(config: ModelConfig, packing: Packing | None) -> bool:
    """Whether one token's product with such a matrix applies the norm before it to its result.

    In other blocks the product would also store its input, for each of its outputs. A wide
    LayerNorm gains too little for the time that its tables take at load, and wide rows of 8 bits
    have no time for the extra work.
    """
    pays = (config.norm == "rms" and not packing) or config.hidden <= WIDEST_LATE_NORM
    return config.block == "pre_norm" and pays and packing in (None, INT8)


def norm_terms(module: str) -> tuple[str, str]:
    """The names of a matrix's products with the gain and with the bias of the norm before it."""
    return f"{module}.times_gain", f"{module}.times_bias"


def norm_tables(
    config: ModelConfig, precision: Precision, weights: Mapping[str, NDArray[Any]]
) -> Tables:
    tables, names = {}, ["qkv", "up", "gate"] if config.gated else ["qkv", "up"]
    for index, name in product(range(config.layers), names) if config.norm == "layer" else ():
        packing = precision.packings.get(module := f"layers.{index}.{name}")
        if not norms_late(config, packing):
            continue
        norm = f"layers.{index}.{'attention' if name == 'qkv' else 'mlp'}_norm"
        gain = weights.get(f"{norm}.weight", np.ones(config.hidden)).astype(np.float32)
        gain += config.norm_gain == "one_plus_weight"
        bias = weights.get(f"{norm}.bias", np.zeros(config.hidden)).astype(np.float32)
        matrix = weights[f"{module}.weight"]
        matrix = int8.unpack(matrix, weights[f"{module}.scales"]) if packing else matrix
        matrix = matrix.astype(np.float32, copy=False)
        for term, vector in zip(norm_terms(module), (gain, bias), strict=True):
            tables[term] = np.einsum("nk,k->n", matrix, vector)  # `@` would start a thread pool
    return tables
