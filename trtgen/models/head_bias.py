"""A head with a bias, as a head without one that gives the same logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.tensors import Readers

SHIFT = 0.25  # a larger one costs the head's input digits, and a smaller one costs its matrix


def fold_head_bias(stored: Readers, norm: str, head: str) -> Readers:
    """Move the head's bias, and the gain and bias of the LayerNorm before it, into its matrix.

    Normalized values add up to zero, so they do not see a number that is added to a whole row of
    the matrix. The norm now only adds `SHIFT` to each value, which sees nothing but the row's sum.
    That sum is therefore free to hold the row's bias.
    """
    names = [f"{module}.{kind}" for module in (norm, head) for kind in ("weight", "bias")]
    if missing := [name for name in names if name not in stored]:
        raise TrtgenError(f"The checkpoint lacks the tensor {missing[0]}.")

    def folded() -> NDArray[Any]:
        gain, shift, matrix, bias = (stored[name]().astype(np.float32) for name in names)
        if not matrix.shape == bias.shape + gain.shape == bias.shape + shift.shape:
            raise TrtgenError(f"The sizes of {', '.join(names)} do not fit each other.")
        sums = (np.einsum("nk,k->n", matrix, shift) + bias) / SHIFT
        matrix *= gain
        matrix += ((sums - matrix.sum(axis=1)) / gain.size)[:, None]
        return matrix

    return stored | {
        f"{norm}.weight": lambda: np.ones_like(stored[f"{norm}.weight"]()),
        f"{norm}.bias": lambda: np.full_like(stored[f"{norm}.bias"](), SHIFT),
        f"{head}.weight": folded,
    }
