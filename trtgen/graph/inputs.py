"""The layout of the weights, which are inputs of the subgraphs: their dtypes, shapes and order."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from trtgen.graph.builder import FLOAT32, DType
from trtgen.graph.packing import SHARED_BY_ROWS, Packing, Stored, round_up
from trtgen.models.config import ModelConfig

ALIGNMENT = 256  # TensorRT needs every input's address to be a multiple of this many bytes.
VOCAB_ALIGNMENT = 64  # With any other number of rows, TensorRT makes a padded copy of the LM head.


class Precision(NamedTuple):
    """An engine's dtype, and the quantization of its weights."""

    dtype: DType
    # The packing of each quantized matrix, by module. A tied LM head is listed as well as its
    # embedding. The LM head and the embeddings can only be INT8. MoE experts cannot have a column
    # order, and a `gate` matrix has the column order and input scales of its `up` matrix.
    packings: Mapping[str, Packing] = {}

    @property
    def quantizes_activations(self) -> bool:
        """Tell whether large steps run any matmul as W8A8."""
        return any(packing.quantizes_activations for packing in self.packings.values())

    def matrix_tensors(self, module: str, rows: int, columns: int) -> dict[str, Stored]:
        """List the tensors that store a module's matrix: "weight", and any of its packing's."""
        if packing := self.packings.get(module):
            return packing.tensors(rows, columns)
        return {"weight": Stored(self.dtype, (rows, columns))}


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Return the stored shape of each module's matrix. The vocabulary is padded with zero rows."""
    padded = replace(config, vocabulary=round_up(config.vocabulary, VOCAB_ALIGNMENT))
    shapes = padded.weight_shapes().items()
    return {name.removesuffix(".weight"): shape for name, shape in shapes if len(shape) == 2}


def stored_tensors(config: ModelConfig, precision: Precision) -> dict[str, Stored]:
    """List every tensor of an engine's weights file, in the file's order.

    The LM head is stored with its mean row subtracted, and that row is stored as `head.mean`. The
    mean adds one large number to all logits (about -100 in GPT-2), which would leave a 16-bit
    matmul few digits for the differences between them. An INT8 head also has a scale for each
    column, because a few of GPT-2's hidden features are very large.
    """
    matrices = {
        module: precision.matrix_tensors(module, *shape)
        for module, shape in matrix_shapes(config).items()
    }

    def of_all_matrices(part: str) -> dict[str, Stored]:
        return {
            f"{module}.{part}": tensors[part]
            for module, tensors in matrices.items()
            if part in tensors
        }

    width = config.embedding_width or config.hidden
    shapes = config.weight_shapes() | {"head.mean": (width,)}
    vectors = {
        name: Stored(precision.dtype, shape) for name, shape in shapes.items() if len(shape) == 1
    }
    if "head" in precision.packings:
        vectors["head.column_scales"] = Stored(FLOAT32, (width,))
    # Grouping by part puts each tensor of a `gate` matrix right before that of its `up` matrix.
    return (
        of_all_matrices("weight")
        | vectors
        | of_all_matrices("scales")
        | of_all_matrices("zeros")
        | of_all_matrices("order")
        | of_all_matrices("tensor_scales")
        | of_all_matrices("input_scales")
    )


def can_merge_gate_up(layer: str, gate_shape: tuple[int, ...], precision: Precision) -> bool:
    """Tell whether a layer's `gate` and `up` matrices can be read as one matrix, `gate_up`.

    They need the same packing, and no alignment padding may lie between them.
    """
    if precision.packings.get(f"{layer}.gate") != precision.packings.get(f"{layer}.up"):
        return False
    tensors = precision.matrix_tensors(f"{layer}.gate", *gate_shape)
    return all(t.size % ALIGNMENT == 0 for part, t in tensors.items() if part not in SHARED_BY_ROWS)


def aliases(config: ModelConfig, precision: Precision) -> dict[str, tuple[str, Stored]]:
    """List the graph inputs that are views of stored tensors: a tied LM head, and `gate_up`.

    Each maps to the name of the stored tensor at whose address it starts, and to its own layout.
    """
    shapes = matrix_shapes(config)
    views = {}
    if config.tied:  # Given one input for both uses, TensorRT would copy it on every step.
        views["head"] = "embedding", shapes["embedding"]
    for module, shape in shapes.items():
        layer, _, name = module.rpartition(".")
        if name == "gate" and can_merge_gate_up(layer, shape, precision):
            views[f"{layer}.gate_up"] = module, (2 * shape[0], shape[1])
    return {
        f"{alias}.{part}": (f"{module}.{part}", tensor)
        for alias, (module, shape) in views.items()
        for part, tensor in precision.matrix_tensors(module, *shape).items()
    }
