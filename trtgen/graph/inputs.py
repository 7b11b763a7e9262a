"""How the weights lie in the memory that a graph is bound to."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtgen.errors import TrtgenError
from trtgen.graph import int8
from trtgen.graph.builder import FLOAT32, DType
from trtgen.models.spec import Spec

ALIGNMENT = 256  # TensorRT wants every input at a multiple of this many bytes


class Precision(NamedTuple):
    dtype: DType
    quantized: bool = False  # the matrices are in 8 bits

    @property
    def parts(self) -> tuple[str, ...]:
        """The tensors that make up a matrix."""
        return ("weight", "scales") if self.quantized else ("weight",)


class Stored(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


def stored_tensors(spec: Spec, precision: Precision) -> dict[str, Stored]:
    """The weights, as an engine stores them.

    Rows of zeros follow the vocabulary, or TensorRT would pad a copy of the head on every step.

    The head is stored less its mean row, `head.mean`. That row adds the same large number to all
    logits (about -100 in GPT-2), which would leave a 16-bit product few digits for the differences.
    In 8 bits its columns have scales too: a few of GPT-2's meet very large values.
    """
    padded, width = -(-spec.vocabulary // 64) * 64, spec.embedding_width or spec.hidden
    shapes = replace(spec, vocabulary=padded).weight_shapes() | {"head.mean": (width,)}
    # With the matrices first, each gate lies right before its `up`, and both can be read as one.
    ordered = sorted(shapes.items(), key=lambda item: -len(item[1]))
    tensors = {name: Stored(precision.dtype, shape) for name, shape in ordered}
    if precision.quantized:
        tensors["head.column_scales"] = Stored(FLOAT32, (width,))
        for name, (rows, *columns) in ordered:
            if columns and name != "position_embedding.weight":
                if columns[0] % int8.PER_WORD:
                    raise TrtgenError(f"For 8 bits, {name} needs a width that 4 divides.")
                tensors[name] = Stored(np.dtype(np.int32), (rows, columns[0] // int8.PER_WORD))
                tensors[scales_of(name)] = Stored(FLOAT32, (rows, 1))
    return tensors


def scales_of(matrix: str) -> str:
    return matrix.removesuffix(".weight") + ".scales"


def aliases(spec: Spec, precision: Precision) -> dict[str, str]:
    """Further inputs, each with the stored weight at whose address it starts."""
    # Given one input for both, TensorRT would copy a tied embedding on every step.
    names = {f"head.{part}": f"embedding.{part}" for part in precision.parts if spec.tied}
    for layer in range(spec.layers if spec.gated else 0):
        names[f"layers.{layer}.gate_up.weight"] = f"layers.{layer}.gate.weight"
    return names
