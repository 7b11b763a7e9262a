"""Checking each shape of an export that runs at its exact length.

In TensorRT-RTX 1.6, a context that is given many shapes computes a few of them wrongly, without an
error. Which ones depends on the shapes that came before, as if its cache of kernels mixed them up.
"""

from collections.abc import Iterator

import numpy as np

from trtgen.executor.checks import relative_error, run
from trtgen.executor.protocol import Executor
from trtgen.exports.shapes import ExactShapes
from trtgen.exports.signature import CannotDrive, Shape
from trtgen.kernels.span import Span, own_blocks


def require_chunks(shapes: ExactShapes) -> None:
    if (reach := shapes.last_start + shapes.chunk) < shapes.max_context:
        raise CannotDrive(
            f"from position {reach} on it takes no chunk, which its single tokens are checked by",
            'Build it with a profile for several tokens on any past, or use device="cpu".',
        )


def wrong_shapes(executor: Executor, shapes: ExactShapes, tolerance: float) -> list[Shape]:
    """Single tokens that differ from the chunk that holds them, and those chunks.

    Rounding makes outliers at a few positions of one text. A fault shows in any text.
    """
    wrong: set[Shape] = set()
    for seed in 0, 1:
        tokens = np.random.default_rng(seed).integers(executor.vocabulary, size=shapes.max_context)
        differing = set(_differing(executor, shapes, tokens.tolist(), tolerance))
        if not (wrong := wrong & differing if seed else differing):
            break
    return sorted(wrong) if any(shape.tokens == 1 for shape in wrong) else []


def _differing(
    executor: Executor, shapes: ExactShapes, tokens: list[int], tolerance: float
) -> Iterator[Shape]:
    table, rows = own_blocks(len(tokens)), executor.limits.max_rows

    def step(start: int, end: int, samples: int = 1) -> list[Span]:
        return [Span(tokens[start:end], start, table, samples)]

    list(run(executor, step(0, 1)))  # no chunk has it, if the past cannot be empty
    for start in shapes.chunk_starts:
        end = min(start + shapes.chunk, len(tokens))
        parts = (
            step(start, stop, min(rows, stop - start)) for stop in range(end, start, -rows)[::-1]
        )
        expected = dict(run(executor, *parts))
        singles = (step(at, at + 1) for at in reversed(expected))  # none reads another's column
        for at, logits in run(executor, *singles):
            if not relative_error(logits, expected[at]) <= tolerance:
                yield from (shapes.at(start, shapes.chunk), shapes.at(at))
        list(run(executor, step(start, end)))
