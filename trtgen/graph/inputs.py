"""How the weights lie in the memory that a graph is bound to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from trtgen.graph.builder import FLOAT32, DType
from trtgen.graph.packing import Packing, Stored
from trtgen.models.config import ModelConfig

ALIGNMENT = 256  # TensorRT wants every input at a multiple of this many bytes


class Precision(NamedTuple):
    dtype: DType
    # Of the quantized matrices, by module. A tied head is there beside its embedding. The head and
    # the embeddings can only be INT8, experts have no `order`, and a gate has that of its `up`.
    packings: Mapping[str, Packing] = {}

    def parts(self, module: str, rows: int, columns: int) -> dict[str, Stored]:
        """The tensors that make up a matrix."""
        if packing := self.packings.get(module):
            return packing.tensors(rows, columns)
        return {"weight": Stored(self.dtype, (rows, columns))}


def matrix_sizes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """By module. Rows of zeros follow the vocabulary, or TensorRT would pad a copy of the head."""
    shapes = replace(config, vocabulary=-(-config.vocabulary // 64) * 64).weight_shapes()
    return {name.removesuffix(".weight"): size for name, size in shapes.items() if len(size) == 2}


def stored_tensors(config: ModelConfig, precision: Precision) -> dict[str, Stored]:
    """The weights, as an engine stores them.

    The head is stored less its mean row, `head.mean`. That row adds the same large number to all
    logits (about -100 in GPT-2), which would leave a 16-bit product few digits for the differences.
    In 8 bits its columns have scales too: a few of GPT-2's meet very large values.
    """
    matrices = {name: precision.parts(name, *size) for name, size in matrix_sizes(config).items()}

    def of_all(part: str) -> dict[str, Stored]:
        """So each part of a gate lies right before that of its `up`."""
        return {f"{name}.{part}": own[part] for name, own in matrices.items() if part in own}

    width = config.embedding_width or config.hidden
    shapes = config.weight_shapes() | {"head.mean": (width,)}
    vectors = {name: Stored(precision.dtype, s) for name, s in shapes.items() if len(s) == 1}
    if "head" in precision.packings:
        vectors["head.column_scales"] = Stored(FLOAT32, (width,))
    return of_all("weight") | vectors | of_all("scales") | of_all("zeros") | of_all("order")


def joins_gate_and_up(layer: str, size: tuple[int, ...], precision: Precision) -> bool:
    """Whether a layer's two can be read as one matrix, as no padding lies between them."""
    gate, up = (precision.packings.get(f"{layer}.{module}") for module in ("gate", "up"))
    parts = [t for name, t in precision.parts(f"{layer}.gate", *size).items() if name != "order"]
    return gate == up and not any(part.size % ALIGNMENT for part in parts)


def aliases(config: ModelConfig, precision: Precision) -> dict[str, tuple[str, Stored]]:
    """Further inputs, each with the stored weight at whose address it starts."""
    # Given one input for both, TensorRT would copy a tied embedding on every step.
    sizes = matrix_sizes(config)
    modules = {"head": ("embedding", sizes["embedding"])} if config.tied else {}
    for name, size in sizes.items():
        if name.endswith(".gate") and joins_gate_and_up(
            name.removesuffix(".gate"), size, precision
        ):
            modules[f"{name}_up"] = name, (2 * size[0], size[1])
    return {
        f"{alias}.{part}": (f"{module}.{part}", tensor)
        for alias, (module, size) in modules.items()
        for part, tensor in precision.parts(module, *size).items()
    }
