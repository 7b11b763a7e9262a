"""Running a known text in every kind of step, to compare its logits with a reference."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.folder import WEIGHTS, Engine
from trtgen.errors import DamagedEngine, TrtgenError
from trtgen.executor.known_text import STEPS, known_text
from trtgen.executor.protocol import Executor
from trtgen.kernels.span import Span
from trtgen.step.batch import Batch

# On `relative_error`. These are far above rounding, and far below a plan that computes wrongly.
PLAN_TOLERANCE = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.3}

Replayed = Iterator[tuple[int, NDArray[np.float32]]]  # positions, and the logits there


def check_engine(executor: Executor, engine: Engine, new_plans: bool) -> None:
    """New plans must give the logits that the build stored. So must a folder without checksums."""
    if engine.checksummed and not new_plans:
        return
    tokens, columns, expected = engine.reference
    tolerance = PLAN_TOLERANCE[engine.manifest.dtype]

    def error_of(replayed: Replayed) -> float:
        errors = ((at, relative_error(x[columns], expected[at])) for at, x in replayed)
        return without_outliers(errors, rerouted=may_reroute(engine))

    # Two of a step's few positions may be outliers by chance. A fault shows at other positions too.
    text = tokens.tolist()
    first_tries, second_tries = replay(executor, text), replay(executor, text, spared=2 * STEPS)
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


def may_reroute(engine: Engine) -> bool:
    """Whether rounding often makes a router choose another expert than the reference's."""
    manifest = engine.manifest
    return bool(engine.config.experts and (manifest.dtype != "float32" or manifest.quantize))


def replay(
    executor: Executor, tokens: Sequence[int], spared: int = 0
) -> Iterator[tuple[str, Replayed]]:
    """Each kind of step by its name. The first fills the KV cache, which the others then share."""
    limits = executor.limits
    text = known_text(tokens[: limits.max_context], limits, spared)
    yield "text", run(executor, *text.reading())
    yield "decode-1", run(executor, *text.alone())
    for rows in limits.row_buckets[1:]:
        yield f"decode-{rows}", run(executor, *text.decoding(rows))
    for size in limits.buckets[1:]:
        yield f"mixed-{size}", run(executor, *text.mixed(size))


def run(executor: Executor, *steps: list[Span]) -> Replayed:
    for spans in steps:
        ends = ((span.start + len(span.tokens), span.num_samples) for span in spans)
        positions = [at for end, count in ends for at in range(end - count, end)]
        executor.submit(Batch(spans, returns_logits=True))
        logits = executor.collect().logits
        assert logits is not None
        yield from zip(positions, logits, strict=True)


def relative_error(logits: NDArray[np.floating], expected: NDArray[np.floating]) -> float:
    """The size of the error over the spread of the logits. An offset changes no probability."""
    return float(np.std(logits - expected) / max(float(np.std(expected)), 1e-6))


def without_outliers(errors: Iterable[tuple[int, float]], rerouted: bool = False) -> float:
    """The largest error after the worst hundredth of the positions, or the worst one.

    At a few positions in a thousand, a real model magnifies any rounding thirty times or more.
    Where tokens may be `rerouted`, many are far off, so just over half of the positions go.
    It is NaN if any error is not finite.
    """
    worst: dict[int, float] = {}
    for position, error in errors:
        if not math.isfinite(error):
            return math.nan
        worst[position] = max(error, worst.get(position, 0))
    outliers = len(worst) // 2 + 1 if rerouted else math.ceil(len(worst) / 100)
    return sorted(worst.values(), reverse=True)[min(outliers, len(worst) - 1)]
