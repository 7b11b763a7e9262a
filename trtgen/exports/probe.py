"""Finding out by experiment whether an export works with a past of fixed length."""

import numpy as np

from trtgen.executor.checks import relative_error, run, without_outliers
from trtgen.executor.protocol import Executor
from trtgen.exports.shapes import Probe, Shapes
from trtgen.exports.signature import WAY_OUT, Shape, Signature, cannot_drive
from trtgen.kernels.span import Span, own_blocks

TOKENS, STEPS = 8, 4  # few, so that each of them matters
NO_EFFECT = 1e-5


def check_export(
    executor: Executor, shapes: Shapes, tried: list[Shape], signature: Signature
) -> None:
    """Each of `tried` must give the logits that a prompt gets."""
    tolerance = 0.3 if signature.pasts[0].dtype.name == "bfloat16" else 0.1
    count = min(TOKENS, shapes.max_context)
    tokens = np.random.default_rng(0).integers(executor.vocabulary, size=count).tolist()
    table = own_blocks(count)
    expected = dict(run(executor, [Span(tokens, 0, table, count)]))
    if not all(np.isfinite(logits).all() for logits in expected.values()):
        raise cannot_drive("its logits are not finite")

    def logits_in(probe: Probe, *starts: int) -> dict[int, np.typing.NDArray[np.float32]]:
        chunks = ((start, tokens[start : start + probe.shape.tokens]) for start in starts)
        shapes.probe = probe
        try:
            return dict(run(executor, [Span(c, start, table, len(c)) for start, c in chunks]))
        finally:
            shapes.probe = None

    def effect_of_the_past(at: int) -> float:
        longest = Shape(1, 1, shapes.max_context)
        empty, full = (logits_in(Probe(longest, filled), at)[at] for filled in (0, count - 1))
        return relative_error(full, empty)

    if not effect_of_the_past(0) <= NO_EFFECT:
        raise cannot_drive("its attention_mask does not hide the unused part of the past")
    if shapes.chunk == 1 and effect_of_the_past(count - 1) <= NO_EFFECT:
        raise cannot_drive("it does not read the start of its past", "Try a lower max_context.")

    for shape in tried:
        errors, starts = [], min(count, shape.past + 1)
        for step in range(1, STEPS + 1):
            given = logits_in(Probe(shape), *(-(step + row) % starts for row in range(shape.rows)))
            errors += [(at, relative_error(logits, expected[at])) for at, logits in given.items()]
        if not (error := without_outliers(errors)) <= tolerance:
            raise cannot_drive(
                f"its logits change by {error:.2g} of their spread with the length of the past "
                f"(in {shape}). It ignores position_ids, loses precision, or has a sliding "
                "window",
                f"For a sliding window, lower max_context to its size. {WAY_OUT}",
            )
