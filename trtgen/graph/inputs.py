"""How the weights and the cache lie in the memory that a graph is bound to."""

from dataclasses import replace

from trtgen.graph.shapes import Buckets
from trtgen.models.spec import Spec

ALIGNMENT = 256  # TensorRT wants every input at a multiple of this many bytes
UPDATED = ".updated"  # ends the name of an output that shares its input's address


def stored_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """The weights' shapes, as an engine stores them.

    Rows of zeros follow the vocabulary, or TensorRT would pad a copy of the head on every step.

    The head is stored less its mean row, `head.mean`. That row adds the same large number to all
    logits (about -100 in GPT-2), which would leave a 16-bit product few digits for the differences.
    """
    padded, width = -(-spec.vocabulary // 64) * 64, spec.embedding_width or spec.hidden
    shapes = replace(spec, vocabulary=padded).weight_shapes() | {"head.mean": (width,)}
    # With the matrices first, each gate lies right before its `up`, and both can be read as one.
    return dict(sorted(shapes.items(), key=lambda item: -len(item[1])))


def aliases(spec: Spec) -> dict[str, str]:
    """Further inputs, each with the stored weight at whose address it starts."""
    # Given one input for both, TensorRT would copy a tied embedding on every step.
    names = {"head.weight": "embedding.weight"} if spec.tied else {}
    for layer in range(spec.layers if spec.gated else 0):
        names[f"layers.{layer}.gate_up.weight"] = f"layers.{layer}.gate.weight"
    return names


def cache_names(layer: int) -> tuple[str, str]:
    return f"layers.{layer}.keys", f"layers.{layer}.values"


def cache_planes(spec: Spec) -> list[str]:
    """The graph's cache inputs, in the order of the cache's first axis."""
    return [name for layer in range(spec.layers) for name in cache_names(layer)]


def cache_shape(spec: Spec, buckets: Buckets) -> tuple[int, int, int, int, int]:
    """[planes, rows, heads, positions, dim], but the planes of values swap the last two axes."""
    return 2 * spec.layers, buckets.max_batch, spec.kv_heads, buckets.capacity, spec.head_dim
