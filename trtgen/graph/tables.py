"""Norms that are fused into the GEMV after them, and the tables that a fused LayerNorm needs.

`Modules.normed_gemvs` has the formula.
"""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.graph import int8
from trtgen.graph.inputs import Precision
from trtgen.graph.packing import INT8, Packing
from trtgen.models.config import ModelConfig

# Above this hidden size, a fused LayerNorm gains too little for the time that its tables take at
# load, and an INT8 GEMV has no time to spare for the norm's sums.
MAX_FUSED_NORM_WIDTH = 2048

Vector = NDArray[np.float32]


def fuses_norm(config: ModelConfig, packing: Packing | None) -> bool:
    """Tell whether a GEMV whose matrix has this packing also computes the norm before it."""
    if config.block != "pre_norm":  # The GEMV would also store its input, once for each output.
        return False
    if packing is None and config.norm == "rms":
        return True
    return packing in (None, INT8) and config.hidden <= MAX_FUSED_NORM_WIDTH


def norm_table_names(module: str) -> tuple[str, str]:
    """Name the tables `W @ gain` and `W @ bias`, for a module's matrix and the norm before it."""
    return f"{module}.times_gain", f"{module}.times_bias"


def norm_tables(
    config: ModelConfig,
    precision: Precision,
    weights: Mapping[str, NDArray[Any]],
    shortcut: Callable[[str, list[Vector]], list[Vector] | None] | None = None,
) -> dict[str, Vector]:
    """Compute the tables of every fused LayerNorm. They are further inputs of the subgraphs.

    `shortcut` may multiply a named matrix by vectors, so that the matrix is not read on the host.
    """
    if config.norm != "layer":
        return {}
    norm_before = {"qkv": "attention_norm", "up": "mlp_norm"}
    if config.gated:
        norm_before["gate"] = "mlp_norm"

    tables: dict[str, Vector] = {}
    for index, name in product(range(config.layers), norm_before):
        module = f"layers.{index}.{name}"
        norm = f"layers.{index}.{norm_before[name]}"
        packing = precision.packings.get(module)
        if not fuses_norm(config, packing):
            continue
        gain = weights.get(f"{norm}.weight", np.ones(config.hidden)).astype(np.float32)
        if config.norm_gain == "one_plus_weight":
            gain += 1
        bias = weights.get(f"{norm}.bias", np.zeros(config.hidden)).astype(np.float32)
        products = shortcut(f"{module}.weight", [gain, bias]) if shortcut else None
        if products is None:
            matrix = weights[f"{module}.weight"]
            if packing:
                matrix = int8.unpack(matrix, weights[f"{module}.scales"])
            matrix = matrix.astype(np.float32, copy=False)
            # `@` would start a thread pool.
            products = [np.einsum("nk,k->n", matrix, vector) for vector in (gain, bias)]
        tables.update(zip(norm_table_names(module), products, strict=True))
    return tables
