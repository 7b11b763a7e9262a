"""Choosing a token, in NumPy. The CPU executor uses this, and choose.cuh must agree with it.

Each token gets Gumbel noise that depends only on the seed, the position and the token's id, and
the best noisy score wins. That is an exact sample of the softmax, and it is the same one whatever
the batch, the device or the order of summation.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.sampling.sampler import NOT_FINITE, Mask, Penalties, Sample
from trtgen.sampling_params import SamplingParams

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # This is the increment of SplitMix64.
BANNED = -1e35  # This is below any score that a bias and the penalties can give.
MASKED = -1e36


class PenaltyState:
    """One sequence's logit bias and token counts, for the whole vocabulary."""

    def __init__(self, vocabulary: int, penalties: Penalties) -> None:
        self._bias = np.zeros(vocabulary, np.float32)
        self._seen = np.zeros(vocabulary, np.int32)
        self._bias[penalties["token"]] = penalties["bias"]
        self._seen[penalties["token"]] = penalties["seen"]

    def count(self, token: int) -> None:
        _count(self._seen, token)

    def apply(
        self, params: SamplingParams, logits: NDArray[Any], position: int, drafts: Sequence[int]
    ) -> NDArray[Any]:
        """Return the scores after the bias, penalties and bans. The drafts count as generated."""
        seen = self._seen.copy()
        for token in drafts:
            _count(seen, token)
        seen = seen[: len(logits)]  # A drafter's vocabulary may be padded less.
        scores = logits + self._bias[: len(logits)]
        count = (seen >> 1).clip(min=0).astype(np.float32)
        penalty = np.float32(params.repetition_penalty)
        repeated = np.where(scores > 0, scores / penalty, scores * penalty)
        # sampler.py describes the bits of `seen`: the prompt's flag, and a count or a ban.
        scores = np.where((seen > 0) | (seen & 1), repeated, scores)
        charge = count * params.frequency_penalty + params.presence_penalty
        scores = np.where(count, scores - charge, scores)
        banned_until = -(seen >> 1)
        return np.asarray(np.where(position < banned_until, BANNED, scores))


def sample(
    params: SamplingParams,
    logits: NDArray[np.float32],
    position: int,
    penalties: PenaltyState | None = None,
    drafts: Sequence[int] = (),
    mask: Mask | None = None,
    target: int | None = None,
) -> Sample:
    """Choose the token at `position`. If a `target` is given, score that token instead."""
    if not np.isfinite(logits).all():
        return Sample(NOT_FINITE, time.perf_counter())
    scores = penalties.apply(params, logits, position, drafts) if penalties else logits
    if mask is not None:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little")
        scores = np.where(allowed, scores, MASKED)
    if params.temperature > 0:
        scores = (scores.astype(np.float64) - scores.max()) / params.temperature
        noisy = scores + _gumbel(params.seed, position, len(scores))
        scores = np.where(scores >= _lowest_kept_score(params, scores), noisy, -np.inf)
    token = int(scores.argmax()) if target is None else target
    if params.logprobs is None:
        return Sample(token, time.perf_counter())
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64))
    best = {int(t): float(logprobs[t]) for t in _top_tokens(logits, params.logprobs)}
    return Sample(token, time.perf_counter(), float(logprobs[token]), best)


def _top_tokens(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Return the likeliest tokens in order. Among equal ones, the lowest id comes first."""
    rank = max(count, 1)
    (tokens,) = np.nonzero(logits >= np.partition(logits, -rank)[-rank])
    return tokens[np.argsort(-logits[tokens], stable=True)[:count]]


def _count(seen: NDArray[np.int32], token: int) -> None:
    """Record that a token was generated. That also lifts its ban."""
    seen[token] = max(seen[token], seen[token] & 1) + 2


def _lowest_kept_score(params: SamplingParams, scores: NDArray[Any]) -> float:
    """Return the lowest score that passes top-k, then top-p, then min-p. The best score is 0."""
    kept = np.sort(scores)[::-1]
    if 0 < params.top_k < len(kept):
        kept = kept[kept >= kept[params.top_k - 1]]
    if params.top_p < 1:
        mass = np.exp(kept).cumsum()
        kept = kept[: np.searchsorted(mass, params.top_p * mass[-1]) + 1]
    return float(kept[np.exp(kept) >= params.min_p][-1])


def _gumbel(seed: int, position: int, count: int) -> NDArray[np.float64]:
    key = _mix(_mix(np.array([seed], np.uint64)) + GOLDEN * np.array([position], np.uint64))
    bits = _mix(key + GOLDEN * np.arange(count, dtype=np.uint64))
    # The winners come from near 0, where floats are dense, so even the rarest token has its chance.
    uniform = np.minimum((bits | 1) * 2.0**-64, 1 - 2.0**-24)
    return np.asarray(-np.log(-np.log1p(-uniform)))


def _mix(x: NDArray[Any]) -> NDArray[Any]:
    """Scramble 64 bits with the output function of SplitMix64."""
    x = x + GOLDEN
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> 31)
