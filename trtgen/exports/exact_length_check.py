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
    """Refuse an export with positions that no chunk reaches, as they cannot be checked."""
    reach = shapes.last_start + shapes.chunk
    if reach < shapes.max_context:
        raise CannotDrive(
            f"from position {reach} on it takes no chunk, which its single tokens are checked by",
            'Build it with a profile for several tokens on any past, or use device="cpu".',
        )


def wrong_shapes(executor: Executor, shapes: ExactShapes, tolerance: float) -> list[Shape]:
    """Return the single-token shapes that differ from the chunk holding them, and those chunks.

    Rounding makes outliers at a few positions of one text. A fault shows in any text.
    """
    wrong: set[Shape] = set()
    for seed in 0, 1:
        tokens = np.random.default_rng(seed).integers(executor.vocabulary, size=shapes.max_context)
        differing = set(_differing(executor, shapes, tokens.tolist(), tolerance))
        wrong = differing if seed == 0 else wrong & differing
        if not wrong:
            break
    return sorted(wrong) if any(shape.tokens == 1 for shape in wrong) else []


def _differing(
    executor: Executor, shapes: ExactShapes, tokens: list[int], tolerance: float
) -> Iterator[Shape]:
    table = own_blocks(len(tokens))
    max_rows = executor.limits.max_rows

    def step(start: int, end: int, num_samples: int = 1) -> list[Span]:
        return [Span(tokens[start:end], start, table, num_samples)]

    list(run(executor, step(0, 1)))  # If the past cannot be empty, no chunk holds the first token.
    for start in shapes.chunk_starts:
        end = min(start + shapes.chunk, len(tokens))
        # A step returns at most `max_rows` rows, so the chunk runs again with a growing end.
        stops = reversed(range(end, start, -max_rows))
        chunks = (step(start, stop, min(max_rows, stop - start)) for stop in stops)
        expected = dict(run(executor, *chunks))
        # Going backwards, no token reads the keys and values that another single token wrote.
        singles = (step(at, at + 1) for at in reversed(expected))
        for at, logits in run(executor, *singles):
            if not relative_error(logits, expected[at]) <= tolerance:
                yield from (shapes.at(start, shapes.chunk), shapes.at(at))
        list(run(executor, step(start, end)))
