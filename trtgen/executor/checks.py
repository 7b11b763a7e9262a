"""Running a known text in every kind of step, to compare its logits with a reference."""

import math
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from trtgen.backends import tensorrt
from trtgen.engine.folder import WEIGHTS, Engine
from trtgen.errors import DamagedEngine, TrtgenError
from trtgen.executor.cpu.prompt_logits import prompt_logits
from trtgen.executor.known_text import STEPS, Steps, known_text
from trtgen.executor.protocol import Executor
from trtgen.kernels.span import AdapterPages, Span
from trtgen.step.batch import Batch
from trtgen.step.model import ModelWeights

# The largest `relative_error` that passes. It is far above rounding, and far below a wrong plan's.
PLAN_TOLERANCE = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.3}
QUANTIZED_CACHE_TOLERANCE = 0.3  # The build's logits come from a KV cache without rounding.
W8A8_MARGIN = 2  # 8-bit activations may add this many times the error that the build measured.
MAX_VERIFYING = 3  # The most sequences in the check of a step that verifies drafts.

Replayed = Iterator[tuple[int, NDArray[np.float32]]]  # Each position, with the logits there.


def check_engine(
    executor: Executor, engine: Engine, new_plans: bool, kv_cache_dtype: str | None = None
) -> None:
    """Refuse an executor that does not give the logits which the engine's build stored.

    New plans are checked in every kind of step. Otherwise only a folder without checksums is
    checked, in the first kind, as nothing else would show damage to its weights.
    """
    if engine.checksummed and not new_plans:
        return
    _check_steps(executor, engine, all_kinds=new_plans, kv_cache_dtype=kv_cache_dtype)
    if new_plans and executor.adapters:
        with_adapter = cast(Executor, _WithEmptyAdapter(executor))
        _check_steps(with_adapter, engine, all_kinds=True, kv_cache_dtype=kv_cache_dtype)


class _WithEmptyAdapter:
    """An executor that gives each span the pool's first page, which is all zeros during a load.

    Its steps run the plans and kernels for adapters, and must give the plain model's logits.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def submit(self, batch: Batch) -> None:
        batch.has_adapters = True
        for span in batch.spans:
            span.adapter = AdapterPages(first=0, num_pages=1)
        self._executor.submit(batch)


def _check_steps(
    executor: Executor, engine: Engine, all_kinds: bool, kv_cache_dtype: str | None
) -> None:
    tokens = engine.reference.tokens.tolist()
    tolerance = (
        QUANTIZED_CACHE_TOLERANCE if kv_cache_dtype else PLAN_TOLERANCE[engine.manifest.dtype]
    )
    tolerance += W8A8_MARGIN * engine.manifest.w8a8_error
    # Two of a step's few positions may be outliers by chance. A fault shows at other positions too.
    first_tries = replay(executor, tokens)
    second_tries = replay(executor, tokens, spared=2 * STEPS)
    for (step, first_try), (_, second_try) in zip(first_tries, second_tries, strict=True):
        error = _error_against_reference(first_try, engine)
        if error > tolerance and step != "text":
            error = _error_against_reference(second_try, engine)
        if not error <= tolerance:  # This also holds for NaN.
            if kv_cache_dtype:
                raise TrtgenError(
                    f'With kv_cache_dtype="{kv_cache_dtype}", the logits in the check {step} are '
                    f"off by {error:.3g}, and {tolerance:.3g} is allowed. This model's keys may "
                    "need more than 8 bits. Load it without kv_cache_dtype."
                )
            raise _explain_failure(engine, step, error, tolerance)
        if not all_kinds:
            return


def _error_against_reference(replayed: Replayed, engine: Engine) -> float:
    _, columns, expected = engine.reference
    errors = (
        (position, relative_error(logits[columns], expected[position]))
        for position, logits in replayed
    )
    return without_outliers(errors, rerouted=may_reroute(engine))


def _explain_failure(engine: Engine, step: str, error: float, tolerance: float) -> TrtgenError:
    """Find out whether the engine's files or the plans and kernels are at fault."""
    if engine.checksummed:
        evidence = "they match their checksums"
    elif _error_against_reference(_recompute_on_cpu(engine), engine) <= tolerance:
        evidence = "they give the right logits on the CPU"
    else:
        cause = "it does not give the logits in reference.safetensors, or trtgen.json was edited"
        return DamagedEngine(engine.data / WEIGHTS, cause)
    return TrtgenError(
        f"The plans are refused: in the check {step}, their logits are off by {error:.3g}, and "
        f"{tolerance:.3g} is allowed. The engine's files are sound, as {evidence}. So a plan or a "
        f"kernel computes wrongly with {_compiler_versions()}. Try other versions or another "
        f"dtype. `trtgen verify {engine.folder}` may show where the fault is."
    )


def _recompute_on_cpu(engine: Engine) -> Replayed:
    """Run the reference text as the build did, without any of the GPU's plans and kernels."""
    weights = ModelWeights(
        engine.config, engine.precision, engine.weights.load(), static_shapes=False
    )
    return enumerate(prompt_logits(weights, engine.reference.tokens.tolist()))


def _compiler_versions() -> str:
    """Name the libraries that compile the GPU's code. Triton itself runs only in children."""
    try:
        versions = [tensorrt.version()]
    except TrtgenError:  # The CPU executor needs no TensorRT.
        versions = ["no TensorRT"]
    for package in "triton", "triton-windows", "nvidia-cuda-nvrtc":
        versions += [f"{package} {found.version}" for found in metadata.distributions(name=package)]
    return ", ".join(dict.fromkeys(versions))


def may_reroute(engine: Engine) -> bool:
    """Whether rounding often makes a router choose another expert than the reference's."""
    manifest = engine.manifest
    return bool(engine.config.experts and (manifest.dtype != "float32" or manifest.quantize))


def replay(
    executor: Executor, tokens: Sequence[int], spared: int = 0
) -> Iterator[tuple[str, Replayed]]:
    """Yield each kind of step by its name. The step runs when its logits are iterated over.

    The first step fills the KV cache, which the later steps share. They do not compute the last
    `spared` tokens of the text.
    """
    limits = executor.limits
    text = known_text(tokens[: limits.max_context], limits, spared)
    yield "text", run(executor, *text.reading())
    yield "decode-1", run(executor, *text.alone())
    for rows in limits.row_buckets[1:]:
        yield f"decode-{rows}", run(executor, *text.decoding(rows))
    for size in limits.buckets[1:]:
        yield f"mixed-{size}", run(executor, *text.mixed(size))
    if executor.drafter:
        for num_drafts in executor.drafter.choices:
            num_spans = min(MAX_VERIFYING, limits.max_batch, limits.max_rows // (1 + num_drafts))
            steps = text.verifying(num_spans, num_drafts)
            yield f"verify-{num_drafts}", _run_verifying(executor, steps, num_drafts)


def run(executor: Executor, *steps: list[Span]) -> Replayed:
    """Run each step, and yield the logits of every position that it samples."""
    for spans in steps:
        yield from _run_batch(executor, Batch(spans, returns_logits=True))


def _run_verifying(executor: Executor, steps: Steps, num_drafts: int) -> Replayed:
    """Like `run`, but the last step verifies drafts, for which attention has its own kernel."""
    *preparations, spans = steps
    yield from run(executor, *preparations)
    batch = Batch(spans, returns_logits=True, verifies=True, num_drafts=num_drafts)
    yield from _run_batch(executor, batch)


def _run_batch(executor: Executor, batch: Batch) -> Replayed:
    positions: list[int] = []
    for span in batch.spans:
        end = span.start + len(span.tokens)
        positions += range(end - span.num_samples, end)
    executor.submit(batch)
    logits = executor.collect().logits
    assert logits is not None
    return zip(positions, logits, strict=True)


def relative_error(logits: NDArray[np.floating], expected: NDArray[np.floating]) -> float:
    """Return the standard deviation of the error over that of the logits.

    This ignores an offset to all logits, which changes no probability.
    """
    return float(np.std(logits - expected) / max(float(np.std(expected)), 1e-6))


def without_outliers(errors: Iterable[tuple[int, float]], rerouted: bool = False) -> float:
    """Return the largest error outside the worst hundredth of the positions, which is rounded up.

    At a few positions in a thousand, a real model magnifies any rounding thirty times or more.
    Where tokens may be `rerouted`, many are far off, so just over half of the positions are left
    out. The result is NaN if any error is not finite.
    """
    worst: dict[int, float] = {}
    for position, error in errors:
        if not math.isfinite(error):
            return math.nan
        worst[position] = max(error, worst.get(position, 0))
    num_outliers = len(worst) // 2 + 1 if rerouted else math.ceil(len(worst) / 100)
    return sorted(worst.values(), reverse=True)[min(num_outliers, len(worst) - 1)]
