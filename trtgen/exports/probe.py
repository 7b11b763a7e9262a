"""Finding out by experiment whether an export works in the shapes that it is given."""

from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from trtgen.executor.checks import relative_error, run, without_outliers
from trtgen.executor.protocol import Executor
from trtgen.exports.shapes import ExactShapes, Probe, Shapes
from trtgen.exports.signature import POSITIONS, WAY_OUT, CannotDrive, Shape, Signature
from trtgen.kernels.span import Span, own_blocks

TOKENS = 8  # The text is short, so that each token matters to the logits.
STEPS = 4
NO_EFFECT = 1e-5  # Logits whose relative error is at most this count as unchanged.

Logits = dict[int, NDArray[np.float32]]  # The key is the position.


class Inconsistent(CannotDrive):
    """The export reads a prompt in order, and its cached steps give other logits."""


class ProbeText:
    """A few random tokens, with the KV cache to themselves."""

    def __init__(self, executor: Executor, shapes: Shapes) -> None:
        self._executor = executor
        self._shapes = shapes
        self.count = min(TOKENS, shapes.max_context)
        random = np.random.default_rng(0)
        self.tokens = random.integers(executor.vocabulary, size=self.count).tolist()

    def read(self, *cuts: int) -> Logits:
        """Run one step from each cut to the next, and return all their logits."""
        steps = ([self._span(start, end)] for start, end in pairwise(cuts))
        return dict(run(self._executor, *steps))

    def probe(self, probe: Probe, *starts: int) -> Logits:
        """Run a span from each start, all in one pass of the probe's shape."""
        self._shapes.probe = probe
        try:
            spans = [self._span(start, start + probe.shape.tokens) for start in starts]
            return dict(run(self._executor, spans))
        finally:
            self._shapes.probe = None

    def _span(self, start: int, end: int) -> Span:
        tokens = self.tokens[start:end]
        return Span(tokens, start, own_blocks(self.count), len(tokens))


def check_export(
    executor: Executor,
    shapes: Shapes,
    tried: list[Shape],
    signature: Signature,
    earlier: Logits | None = None,
) -> Logits:
    """Refuse an export that is run wrongly. Return logits, which must match any `earlier`."""
    tolerance = 0.3 if signature.pasts[0].dtype.name == "bfloat16" else 0.1
    text = ProbeText(executor, shapes)
    cuts = range(text.count + 1) if isinstance(shapes, ExactShapes) else (0, text.count)
    expected = text.read(*cuts)
    if not all(np.isfinite(logits).all() for logits in expected.values()):
        raise CannotDrive("its logits are not finite")
    if earlier and not _error(expected, earlier) <= tolerance:
        raise CannotDrive("its logits change when it runs in CUDA graphs")
    if isinstance(shapes, ExactShapes):
        _check_exact(text, shapes, expected, tolerance)
    else:
        _check_padded(text, shapes, tried, expected, tolerance)
    return expected


def _check_exact(text: ProbeText, shapes: ExactShapes, expected: Logits, tolerance: float) -> None:
    """Refuse an export whose prompt chunks give other logits than its single tokens."""
    count = text.count
    first = shapes.mode.min_past
    error = partial(_error, expected=expected)

    if error(text.probe(Probe(shapes.at(count - 1), num_filled=0), count - 1)) <= NO_EFFECT:
        raise CannotDrive("it does not read its past")
    if first:
        text.read(0, 1)
        with_past_of_one = Probe(shapes.at(1), num_filled=1)
        if not error(text.probe(with_past_of_one, 0)) <= NO_EFFECT:
            raise CannotDrive("its first token does not settle on a past of one")
        second = text.tokens[1]
        text.tokens[1] = text.tokens[0]  # Only its position now tells it from the first token.
        if relative_error(text.probe(with_past_of_one, 1)[1], expected[0]) <= NO_EFFECT:
            raise CannotDrive(f"it ignores {POSITIONS}")
        text.tokens[1] = second
    if shapes.chunk == 1:
        return

    short = text.read(0, first + 2)
    whole = text.read(0, count)
    if not relative_error(short[first], whole[first]) <= tolerance / 10:
        raise CannotDrive("the tokens of a chunk see those after them")
    prompt_error = error(whole)
    if not prompt_error <= tolerance:
        raise Inconsistent(
            f"its cached steps differ from a prompt by {prompt_error:.2g} of their spread"
        )
    half = count // 2
    if half > shapes.last_start:
        return
    if not error(text.probe(Probe(shapes.at(half, shapes.chunk)), half)) <= tolerance:
        raise CannotDrive("a chunk does not follow on from its past")


def _check_padded(
    text: ProbeText, shapes: Shapes, tried: list[Shape], expected: Logits, tolerance: float
) -> None:
    """Refuse an export unless each shape in `tried` gives the logits that a prompt gets."""
    count = text.count

    def effect_of_the_past(at: int) -> float:
        longest = Shape(1, 1, shapes.max_context)
        empty = text.probe(Probe(longest, num_filled=0), at)[at]
        full = text.probe(Probe(longest, num_filled=count - 1), at)[at]
        return relative_error(full, empty)

    if not effect_of_the_past(0) <= NO_EFFECT:
        raise CannotDrive("its attention_mask does not hide the unused part of the past")
    if shapes.chunk == 1 and effect_of_the_past(count - 1) <= NO_EFFECT:
        raise CannotDrive("it does not read the start of its past", "Try a lower max_context.")

    for shape in tried:
        errors = []
        num_starts = min(count, shape.past + 1)
        for step in range(1, STEPS + 1):
            starts = [-(step + row) % num_starts for row in range(shape.rows)]  # From the end.
            given = text.probe(Probe(shape), *starts)
            errors += [(at, relative_error(logits, expected[at])) for at, logits in given.items()]
        error = without_outliers(errors)
        if not error <= tolerance:
            raise CannotDrive(
                f"its logits change by {error:.2g} of their spread with the length of the past "
                f"(in {shape}). It ignores position_ids, loses precision, or has a sliding "
                "window",
                f"For a sliding window, lower max_context to its size. {WAY_OUT}",
            )


def _error(given: Logits, expected: Logits) -> float:
    return without_outliers((at, relative_error(x, expected[at])) for at, x in given.items())
