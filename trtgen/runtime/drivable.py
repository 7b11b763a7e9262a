"""Finding out by experiment whether an export works with a past of fixed length."""

import numpy as np

from trtgen.engine.signature import WAY_OUT, Signature, cannot_drive
from trtgen.graph.shapes import Shape
from trtgen.runtime import prompts
from trtgen.runtime.executor import Executor
from trtgen.runtime.replay import relative_error, replay, without_outliers

TOKENS = 8  # few, so that each of them matters
NO_EFFECT = 1e-5


def check_export(executor: Executor, shapes: list[Shape], signature: Signature) -> None:
    """Each of `shapes` must give the logits that the scoring shape gives."""
    tolerance = 0.3 if signature.pasts[0].dtype.name == "bfloat16" else 0.1
    vocabulary, count = executor.vocabulary, min(TOKENS, executor.buckets.max_context)
    tokens = np.random.default_rng(0).integers(vocabulary, size=count).tolist()
    expected = prompts.score(executor, tokens)
    if not np.isfinite(expected).all():
        raise cannot_drive("its logits are not finite")

    def change_at(position: int) -> float:
        executor.score([tokens[position]], position)
        return relative_error(executor.read("logits", (vocabulary,)), expected[position])

    if not change_at(0) <= NO_EFFECT:  # the cache is now full of what the mask should hide
        raise cannot_drive("its attention_mask does not hide the unused part of the past")
    executor.begin(count)
    if executor.buckets.score.tokens == 1 and change_at(1) <= NO_EFFECT:
        raise cannot_drive("it does not read the start of its past", "Try a lower max_context.")

    for shape in shapes:
        replayed = replay(executor, shape, tokens)
        error = without_outliers([relative_error(row, expected[at]) for at, row in replayed])
        if not error <= tolerance:
            raise cannot_drive(
                f"its logits change by {error:.2g} of their spread with the length of the past "
                f"(in {shape}). It ignores position_ids, loses precision, or has a sliding "
                "window",
                f"For a sliding window, lower max_context to its size. {WAY_OUT}",
            )
