"""Running a known text through one chosen shape, to compare its logits with a reference."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.folder import Engine
from trtgen.errors import TrtgenError
from trtgen.graph.shapes import Shape
from trtgen.runtime import prompts
from trtgen.runtime.executor import Executor
from trtgen.sampling_params import SamplingParams

STEPS = 4
# On `relative_error`. These are far above rounding, and far below a plan that computes wrongly.
PLAN_TOLERANCE = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.3}


def check_plan(executor: Executor, engine: Engine, shape: Shape) -> None:
    """Refuse a plan that does not give the logits which the build stored."""
    tokens, columns, expected = engine.reference
    replayed = replay(executor, shape, tokens.tolist())
    error = without_outliers([relative_error(row[columns], expected[at]) for at, row in replayed])
    if not error <= (tolerance := PLAN_TOLERANCE[engine.manifest.dtype]):
        raise TrtgenError(
            f"The plan {shape} is refused: its logits are off by {error:.3g}, and {tolerance} is "
            f"allowed. `trtgen verify {engine.folder}` may show where. If it fails with "
            "`--device cpu`, build the engine again. If not, try another TensorRT version or dtype."
        )


def replay(
    executor: Executor, shape: Shape, tokens: Sequence[int]
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Positions in `tokens` and the logits that `shape` gives there, as far in as it reaches."""
    tokens = tokens[: shape.window]
    if shape.kind == "score":
        yield from enumerate(prompts.score(executor, tokens))
    elif shape.kind == "prefill":
        for end in (len(tokens) // 2, *range(len(tokens), 0, -1)[:STEPS]):
            start = max(0, end - shape.tokens)
            _enter(executor, tokens[:start])
            executor.prefill(shape, tokens[start:end], start)
            executor.collect()
            yield end - 1, executor.read("logits", (executor.vocabulary,))
    elif shape.kind == "trial":
        yield from _replay_trial(executor, shape, tokens)
    else:
        yield from _replay_decode(executor, shape, tokens)


def _replay_decode(
    executor: Executor, shape: Shape, tokens: Sequence[int]
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    steps = min(STEPS, len(tokens) - 1)
    lengths = _fill_rows(executor, shape.rows, tokens[:-steps])
    for step in range(steps):
        positions = [length + step for length in lengths]
        executor.feed([tokens[position] for position in positions])
        executor.decode(shape, shape.rows)
        executor.collect()
        logits = executor.read("logits", (shape.rows, executor.vocabulary))
        yield from zip(positions, logits, strict=True)


def _replay_trial(
    executor: Executor, shape: Shape, tokens: Sequence[int]
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    lengths = _fill_rows(executor, shape.rows, tokens[: -shape.tokens])
    positions = [length + index for length in lengths for index in range(shape.tokens)]
    executor.try_tokens(shape, [tokens[position] for position in positions])
    logits = executor.read("logits", (shape.outputs, executor.vocabulary))
    yield from zip(positions, logits, strict=True)


def _fill_rows(executor: Executor, rows: int, tokens: Sequence[int]) -> list[int]:
    """Put starts of `tokens` into the first rows, ever shorter, and return their lengths."""
    lengths = [len(tokens) - row * len(tokens) // rows for row in range(rows)]
    for row, length in enumerate(lengths):
        _enter(executor, tokens[:length])
        if row != (entry := executor.buckets.max_batch - 1):
            executor.move(entry, row, length)
    return lengths


def _enter(executor: Executor, tokens: Sequence[int]) -> None:
    executor.begin(len(tokens))
    executor.configure(SamplingParams(), tokens, [])
    end = 0
    while end < len(tokens):
        shape, start, end = prompts.next_chunks(executor.buckets, end, len(tokens))[0]
        executor.prefill(shape, tokens[start:end], start)
        executor.collect()


def relative_error(logits: NDArray[np.floating], expected: NDArray[np.floating]) -> float:
    """The size of the error over the spread of the logits. An offset changes no probability."""
    return float(np.std(logits - expected) / max(float(np.std(expected)), 1e-6))


def without_outliers(errors: Sequence[float]) -> float:
    """The largest error after the worst hundredth, or the worst one. NaN if any is not finite.

    At a few positions in a thousand, a real model magnifies any rounding thirty times or more.
    """
    if not np.isfinite(errors).all():
        return np.nan
    return sorted(errors, reverse=True)[min(math.ceil(len(errors) / 100), len(errors) - 1)]
