"""The decoder's dense work as small ONNX graphs, the pieces. Attention runs between them.

    embedding, then for each layer qkv, (attention), mlp, and last select, final_norm and head

Weights are inputs, so all layers of a kind run the same pieces. Everything between two products,
the residual stream and the norms among it, is FP32. A piece with quantized matrices or experts is
several plans, with our kernels between them.
"""

from typing import Literal, NamedTuple

from trtgen.graph.builder import FLOAT32, INT32
from trtgen.graph.inputs import Precision
from trtgen.graph.packing import Stored
from trtgen.models.spec import Spec

MAX_TOKENS = 2048  # in a step

Kind = Literal["embedding", "qkv", "mlp", "select", "final_norm", "head"]


class Piece(NamedTuple):
    kind: Kind
    tokens: int | None  # None takes any number, in the plain forms that suit a CPU
    layer: int = 0  # the first of the kind that it is for

    def __str__(self) -> str:
        return f"{self.kind}-{self.tokens}" + (f"-{self.layer}" if self.layer else "")


def layer_kinds(spec: Spec, precision: Precision) -> list[int]:
    """For each layer, the first that has the same pieces."""
    kinds: list[object] = []
    for index, layer in enumerate(spec.each_layer):
        prefix, packings = f"layers.{index}.", precision.packings.items()
        own = {name.removeprefix(prefix): p for name, p in packings if name.startswith(prefix)}
        kinds.append((layer, own))
    return [kinds.index(kind) for kind in kinds]


def body_pieces(tokens: int | None, layer: int = 0) -> tuple[Piece, Piece, Piece]:
    return Piece("embedding", tokens), Piece("qkv", tokens, layer), Piece("mlp", tokens, layer)


def head_pieces(rows: int | None) -> list[Piece]:
    """For one row the final norm stands alone, or TensorRT repeats it for each logit."""
    return [Piece("final_norm", 1), Piece("head", 1)] if rows == 1 else [Piece("head", rows)]


def ending(rows: int | None, layers: int, select: bool) -> list[tuple[Piece, int]]:
    """The pieces after the layers, each with the layer that it runs as.

    If all tokens are sampled after, there is nothing to `select`.
    """
    first = [(Piece("select", rows), layers)] if select else []
    return first + [(piece, layers + select) for piece in head_pieces(rows)]


def bound_to(name: str, layer: int, layers: int) -> str:
    """The weight or buffer for a piece's tensor. The embedding runs as layer -1."""
    prefix, _, rest = name.partition(".")
    match prefix:
        case "layer" | "again":
            return f"layers.{layer}.{rest}"
        case "next":  # what the last layer computes with this is not used
            return f"layers.{(layer + 1) % layers}.{rest}"
        case "residual" | "output":  # two buffers take turns
            return f"residual.{(layer + (prefix == 'output')) % 2}"
    return name


def buffers(spec: Spec, precision: Precision) -> dict[str, Stored]:
    """One token's row of what passes from piece to piece, in a layer with this spec."""
    dtype, width = precision.dtype, spec.embedding_width or spec.hidden
    return {
        "tokens": Stored(INT32, ()),
        "positions": Stored(INT32, ()),
        "rows": Stored(INT32, ()),
        "residual.0": Stored(FLOAT32, (spec.hidden,)),
        "residual.1": Stored(FLOAT32, (spec.hidden,)),
        "normed": Stored(dtype, (spec.hidden,)),
        "embedded": Stored(dtype, (spec.hidden if spec.layer_input else 0,)),
        "qkv": Stored(dtype, (spec.qkv_width,)),
        "gates": Stored(FLOAT32, (2 * spec.delta.value_heads if spec.delta else 0,)),
        "attended": Stored(FLOAT32 if spec.recurrent else dtype, (spec.mixed_width,)),
        "final": Stored(FLOAT32, (width,)),
        "common": Stored(FLOAT32, (1,)),
        "logits": Stored(FLOAT32, (spec.vocabulary,)),
    }


def row_bytes(*sets: dict[str, Stored]) -> dict[str, int]:
    """The most that each buffer has in any of them."""
    sizes: dict[str, int] = {}
    for name, row in (item for rows in sets for item in rows.items()):
        sizes[name] = max(sizes.get(name, 0), row.size)
    return sizes
