"""Measuring how far an engine's logits and hidden states are from those of transformers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.executor.checks import relative_error, without_outliers

Floats = NDArray[np.float32]


class Tolerance(NamedTuple):
    """The largest errors with which a comparison passes."""

    relative_error: float
    kl: float  # The mean KL divergence, in nats.


@dataclass(frozen=True)
class Comparison:
    """The result for one kind of step."""

    step: str
    positions: int
    max_error: float  # The largest error in any logit.
    relative_error: float  # The largest relative error at any position that is no outlier.
    top1: float  # The share of positions at which the best token is the same.
    kl: float
    passed: bool


@np.errstate(all="ignore")  # An engine that gives NaN must fail the comparison, and not warn.
def compare_logits(
    step: str,
    replayed: Iterable[tuple[int, Floats]],
    expected_logits: Floats | list[Floats],
    tolerance: Tolerance,
    rerouted: bool,
) -> Comparison:
    """Compare a step's logits with the expected ones at the same positions of the text.

    If rounding may have `rerouted` tokens to other experts, the median position is judged.
    """
    absolute_errors = []
    relative_errors = []
    agreements = []
    divergences = []
    for position, logits in replayed:
        expected = expected_logits[position]
        absolute_errors.append(np.abs(logits - expected).max())
        relative_errors.append((position, relative_error(logits, expected)))
        agreements.append(logits.argmax() == expected.argmax())
        divergences.append(_kl_divergence(expected, logits))

    error = without_outliers(relative_errors, rerouted)
    if rerouted:
        kl = without_outliers(enumerate(divergences), rerouted=True)
    else:
        kl = float(np.mean(divergences))
    return Comparison(
        step=step,
        positions=len(agreements),
        max_error=float(np.max(absolute_errors)),
        relative_error=error,
        top1=float(np.mean(agreements)),
        kl=kl,
        passed=error <= tolerance.relative_error and kl <= tolerance.kl,
    )


@np.errstate(all="ignore")
def first_divergence(
    states: Floats, expected: Floats, tolerance: Tolerance, rerouted: bool
) -> str | None:
    """Describe the first place whose output is wrong: the embedding, or a layer.

    Both arrays are [1 + layers, tokens, hidden size].
    """
    errors = np.linalg.norm(states - expected, axis=2) / np.linalg.norm(expected, axis=2)
    layer_errors = np.median(errors, axis=1) if rerouted else np.max(errors, axis=1)
    limit = tolerance.relative_error / 2  # A fault is smaller where it starts than in the logits.
    for index, error in enumerate(layer_errors):
        if not error <= limit:
            place = f"layer {index - 1}" if index else "the embedding"
            return f"{place}, whose output is off by {error:.2g} of its size"
    return None


@np.errstate(all="ignore")
def perplexity(logits: Iterable[Floats], tokens: list[int]) -> float:
    """Return the perplexity of the tokens after the first, given the logits after each token."""
    predictions = zip(logits, tokens[1:], strict=False)
    return float(np.exp(-np.mean([_log_softmax(row)[token] for row, token in predictions])))


def _kl_divergence(expected: Floats, logits: Floats) -> float:
    log_p = _log_softmax(expected)
    log_q = _log_softmax(logits)
    return float(np.exp(log_p) @ (log_p - log_q))


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    precise = logits.astype(np.float64)
    return np.asarray(precise - np.logaddexp.reduce(precise))
