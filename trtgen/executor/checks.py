"""Running a known text in every kind of step, to compare its logits with a reference."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.folder import WEIGHTS, Engine
from trtgen.errors import DamagedEngine, TrtgenError
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import Batch, Executor
from trtgen.kernels.attention.tiles import MAX_CHUNKS
from trtgen.kernels.span import Span, own_blocks

# On `relative_error`. These are far above rounding, and far below a plan that computes wrongly.
PLAN_TOLERANCE = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.3}
STEPS = 4  # of a lone sequence

Replayed = Iterator[tuple[int, NDArray[np.float32]]]  # positions, and the logits there


def check_engine(executor: Executor, engine: Engine, new_plans: bool) -> None:
    """New plans must give the logits that the build stored. So must a folder without checksums."""
    if engine.checksummed and not new_plans:
        return
    tokens, columns, expected = engine.reference
    tolerance = PLAN_TOLERANCE[engine.manifest.dtype]

    def error_of(replayed: Replayed) -> float:
        return without_outliers(
            (at, relative_error(x[columns], expected[at])) for at, x in replayed
        )

    # Two of a step's few positions may be outliers by chance. A fault shows at other positions too.
    text = tokens[: executor.limits.max_context].tolist()
    first_tries, second_tries = replay(executor, text), replay(executor, text[: -2 * STEPS] or text)
    for (name, replayed), (_, elsewhere) in zip(first_tries, second_tries, strict=True):
        if (error := error_of(replayed)) > tolerance and name != "text":
            error = error_of(elsewhere)
        if not error <= tolerance and name == "text" and not engine.checksummed:
            cause = (
                "it does not give the logits in reference.safetensors, or trtgen.json was edited"
            )
            raise DamagedEngine(engine.data / WEIGHTS, cause)
        if not error <= tolerance:
            raise TrtgenError(
                f"The plans are refused: in the check {name}, their logits are off by {error:.3g}, "
                f"and {tolerance} is allowed. `trtgen verify {engine.folder}` may show where. Try "
                "another TensorRT version or dtype."
            )
        if not new_plans:
            return


def replay(executor: Executor, tokens: Sequence[int]) -> Iterator[tuple[str, Replayed]]:
    """Each kind of step by its name. The first fills the KV cache, which the others then share."""
    limits = executor.limits
    tokens = tokens[: limits.max_context]
    yield "text", read_text(executor, tokens)
    yield "decode-1", run(executor, *([span] for span in _decoding(tokens, STEPS)))
    for rows in limits.row_buckets[1:]:
        yield f"decode-{rows}", run(executor, _decoding(tokens, rows))
    for size in limits.buckets[1:]:
        yield f"mixed-{size}", run(executor, mixed_spans(tokens, size, limits))


def read_text(executor: Executor, tokens: Sequence[int]) -> Replayed:
    """The logits at every position, from chunks that cross the blocks' edges and from decoding."""
    table, chunked = own_blocks(len(tokens)), max(0, len(tokens) - STEPS)
    size = max(1, executor.limits.max_rows - 3)
    cuts = pairwise([*range(0, chunked, size), *range(chunked, len(tokens) + 1)])
    return run(executor, *([Span(tokens[a:b], a, table, b - a)] for a, b in cuts))


def mixed_spans(tokens: Sequence[int], size: int, limits: Limits) -> list[Span]:
    """Spans of `size` tokens in all: chunks from all over the text, and a few single tokens."""
    table, left, spans = own_blocks(len(tokens)), size - min(3, size // 4), list[Span]()
    longest = max(-(-left // MAX_CHUNKS), left // 2 + 1)
    while left > 1 and len(spans) < min(MAX_CHUNKS, limits.max_rows // 2):
        count = min(left, longest, len(tokens))
        start = (len(tokens) - count) // (len(spans) + 1)
        spans.append(Span(tokens[start : start + count], start, table, 1))
        left -= count
    room = limits.max_rows - len(spans)
    singles = min(size - sum(len(span.tokens) for span in spans), room)
    for span in spans:
        span.samples += min(len(span.tokens) - 1, STEPS, (room - singles) // len(spans))
    return spans + _decoding(tokens, singles)


def run(executor: Executor, *steps: list[Span]) -> Replayed:
    for spans in steps:
        executor.submit(Batch(spans, wants_logits=True))
        logits = executor.collect().logits
        assert logits is not None
        ends = ((span.start + len(span.tokens), span.samples) for span in spans)
        positions = (at for end, count in ends for at in range(end - count, end))
        yield from zip(positions, logits, strict=True)


def _decoding(tokens: Sequence[int], count: int) -> list[Span]:
    table, last = own_blocks(len(tokens)), len(tokens) - 1
    positions = (last - n * last // count for n in range(count))
    return [Span(tokens[at : at + 1], at, table, 1) for at in positions]


def relative_error(logits: NDArray[np.floating], expected: NDArray[np.floating]) -> float:
    """The size of the error over the spread of the logits. An offset changes no probability."""
    return float(np.std(logits - expected) / max(float(np.std(expected)), 1e-6))


def without_outliers(errors: Iterable[tuple[int, float]]) -> float:
    """The largest error after the worst hundredth of the positions, or the worst one.

    At a few positions in a thousand, a real model magnifies any rounding thirty times or more.
    It is NaN if any error is not finite.
    """
    worst: dict[int, float] = {}
    for position, error in errors:
        if not math.isfinite(error):
            return math.nan
        worst[position] = max(error, worst.get(position, 0))
    return sorted(worst.values(), reverse=True)[min(math.ceil(len(worst) / 100), len(worst) - 1)]
