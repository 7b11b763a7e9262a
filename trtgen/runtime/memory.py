"""How much memory an engine takes."""

import math

from trtgen.engine.folder import Engine
from trtgen.errors import TrtgenError
from trtgen.graph.inputs import cache_shape


def cache_bytes(engine: Engine) -> int:
    return math.prod(cache_shape(engine.spec, engine.buckets)) * engine.dtype.itemsize


def output_sizes(engine: Engine) -> dict[str, int]:
    """The most floats that any of the engine's graphs writes to each output."""
    spec, buckets = engine.spec, engine.buckets
    return {
        "logits": max(shape.outputs for shape in buckets.shapes) * engine.vocabulary,
        "hidden": (spec.layers + 1) * buckets.score.tokens * spec.hidden,
    }


def does_not_fit(engine: Engine, place: str) -> TrtgenError:
    limits, weights = engine.buckets, engine.weights.size
    return TrtgenError(
        f"The engine does not fit on {place}. It needs {gib(weights)} for weights, "
        f"{gib(cache_bytes(engine))} for the cache, and some working memory. The cache grows with "
        f"max_batch (now {limits.max_batch}) times max_context (now {limits.max_context}): "
        "lower them with `trtgen build --max-batch N --max-context N`, or use a smaller model."
    )


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
