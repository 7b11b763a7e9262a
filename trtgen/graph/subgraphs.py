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
from trtgen.models.config import ModelConfig

MAX_TOKENS = 2048  # in a step

Kind = Literal["embedding", "qkv", "mlp", "select", "final_norm", "head"]


class Subgraph(NamedTuple):
    kind: Kind
    tokens: int | None  # None takes any number, in the plain forms that suit a CPU
    layer: int = 0  # the first of the kind that it is for

    def __str__(self) -> str:
        return f"{self.kind}-{self.tokens}" + (f"-{self.layer}" if self.layer else "")


def layer_kinds(config: ModelConfig, precision: Precision) -> list[int]:
    """For each layer, the first that has the same pieces."""
    kinds: list[object] = []
    for index, layer in enumerate(config.each_layer):
        prefix, packings = f"layers.{index}.", precision.packings.items()
        own = {name.removeprefix(prefix): p for name, p in packings if name.startswith(prefix)}
        kinds.append((layer, own))
    return [kinds.index(kind) for kind in kinds]


def layer_subgraphs(tokens: int | None, layer: int = 0) -> tuple[Subgraph, Subgraph, Subgraph]:
    return (
        Subgraph("embedding", tokens),
        Subgraph("qkv", tokens, layer),
        Subgraph("mlp", tokens, layer),
    )


def lm_head_subgraphs(rows: int | None) -> list[Subgraph]:
    """For one row the final norm stands alone, or TensorRT repeats it for each logit."""
    return (
        [Subgraph("final_norm", 1), Subgraph("head", 1)] if rows == 1 else [Subgraph("head", rows)]
    )


def ending(rows: int | None, layers: int, select: bool) -> list[tuple[Subgraph, int]]:
    """The pieces after the layers, each with the layer that it runs as.

    If all tokens are sampled after, there is nothing to `select`.
    """
    first = [(Subgraph("select", rows), layers)] if select else []
    return first + [(piece, layers + select) for piece in lm_head_subgraphs(rows)]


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


def buffers(config: ModelConfig, precision: Precision) -> dict[str, Stored]:
    """One token's row of what passes from piece to piece, in a layer with this spec."""
    dtype, width = precision.dtype, config.embedding_width or config.hidden
    return {
        "tokens": Stored(INT32, ()),
        "positions": Stored(INT32, ()),
        "rows": Stored(INT32, ()),
        "residual.0": Stored(FLOAT32, (config.hidden,)),
        "residual.1": Stored(FLOAT32, (config.hidden,)),
        "normed": Stored(dtype, (config.hidden,)),
        "embedded": Stored(dtype, (config.hidden if config.layer_input else 0,)),
        "qkv": Stored(dtype, (config.qkv_width,)),
        "gates": Stored(FLOAT32, (2 * config.delta.value_heads if config.delta else 0,)),
        "attended": Stored(FLOAT32 if config.recurrent else dtype, (config.attention_width,)),
        "final": Stored(FLOAT32, (width,)),
        "common": Stored(FLOAT32, (1,)),
        "logits": Stored(FLOAT32, (config.vocabulary,)),
    }


def row_bytes(*sets: dict[str, Stored]) -> dict[str, int]:
    """The most that each buffer has in any of them."""
    sizes: dict[str, int] = {}
    for name, row in (item for rows in sets for item in rows.items()):
        sizes[name] = max(sizes.get(name, 0), row.size)
    return sizes
