"""Folding the bias of an LM head into its matrix, for Phi, GPT-J and CodeGen."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.tensors import Readers

SHIFT = 0.25  # A larger value loses digits of the head's input, and a smaller one of its matrix.


def folded_names(norm: str, head: str) -> tuple[str, ...]:
    return tuple(f"{module}.{kind}" for module in (norm, head) for kind in ("weight", "bias"))


def fold_head_bias(stored: Readers, norm: str, head: str) -> Readers:
    """Move the head's bias, and the gain and bias of the LayerNorm before it, into its matrix.

    Normalized values add up to zero, so adding a constant to a row of the matrix does not change
    the row's dot product with them. The new norm has a gain of 1 and a bias of SHIFT, which adds
    SHIFT times the row's sum to the logit. So each row gets the constant that makes this term equal
    to its bias.
    """
    names = folded_names(norm, head)
    if missing := [name for name in names if name not in stored]:
        raise TrtgenError(f"The checkpoint lacks the tensor {missing[0]}.")

    def folded() -> NDArray[Any]:
        gain, norm_bias, matrix, bias = (stored[name]().astype(np.float32) for name in names)
        if not matrix.shape == bias.shape + gain.shape == bias.shape + norm_bias.shape:
            raise TrtgenError(f"The sizes of {', '.join(names)} do not fit each other.")
        row_sums = (np.einsum("nk,k->n", matrix, norm_bias) + bias) / SHIFT
        matrix *= gain
        matrix += ((row_sums - matrix.sum(axis=1)) / gain.size)[:, None]
        return matrix

    return stored | {
        f"{norm}.weight": lambda: np.ones_like(stored[f"{norm}.weight"]()),
        f"{norm}.bias": lambda: np.full_like(stored[f"{norm}.bias"](), SHIFT),
        f"{head}.weight": folded,
    }
