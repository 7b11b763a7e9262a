"""Choosing a token, in NumPy. The CPU executor uses this, and cuda/choose.cuh must agree with it.

Each token gets Gumbel noise that depends only on the seed, the position and the token's id, and
the best noisy score wins. That is an exact draw from the softmax, and it is the same draw whatever
the batch, the device or the order of summation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import Buckets
from trtgen.sampling_params import SamplingParams

NOT_FINITE = -1  # in place of a token
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MAX_BIAS = 1e30
BANNED = -1e35  # a score below any that a bias and the penalties can give
PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
FLOATS = "temperature", "top_p", "min_p", *PENALTIES

Sampler = np.void  # one row's state: a record of `sampler_dtype`


class Draw(NamedTuple):
    token: int
    device_time: float  # seconds, on the clock of the device that drew it
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


def sampler_dtype(vocabulary: int, buckets: Buckets) -> np.dtype[np.void]:
    """The layout of `struct Sampler` in cuda/choose.cuh."""
    return np.dtype(
        [
            ("seed", "u8"),
            *((name, "f4") for name in FLOATS),
            ("top_k", "i4"),
            ("logprobs", "i4"),  # -1 for none
            ("adjusts", "i4"),  # whether the last three fields are in use
            ("history", "i4", (buckets.max_context if buckets.proposals else 1,)),  # its tokens
            ("bias", "f4", (vocabulary,)),
            ("seen", "u4", (vocabulary,)),  # twice the times generated, plus 1 if in the prompt
            ("banned", "i4", (vocabulary,)),  # the first position at which a token may go
        ],
        align=True,
    )


def start(
    sampler: Sampler, options: SamplingParams, prompt: Sequence[int], new: Sequence[int]
) -> None:
    """Fill `sampler` for a request that has generated the tokens `new` so far."""
    for name in ("seed", "top_k", *FLOATS):
        sampler[name] = getattr(options, name)
    sampler["logprobs"] = -1 if options.logprobs is None else options.logprobs
    history = [*prompt, *new][: len(sampler["history"])]
    sampler["history"][: len(history)] = history
    penalties = options.repetition_penalty - 1, options.presence_penalty, options.frequency_penalty
    banned = options.banned_after(len(prompt))
    sampler["adjusts"] = any(penalties) or bool(options.logit_bias or banned)
    if sampler["adjusts"]:
        bias, seen = sampler["bias"], sampler["seen"]
        bias[:] = seen[:] = sampler["banned"][:] = 0
        sampler["banned"][list(banned)] = [min(len(prompt) + n, 2**31 - 1) for n in banned.values()]
        bias[list(options.logit_bias)] = np.clip(
            [*options.logit_bias.values()], -MAX_BIAS, MAX_BIAS
        )
        seen[list(prompt)] = 1
        np.add.at(seen, list(new), 2)


def sample(sampler: Sampler, logits: NDArray[np.float32], position: int, now: float) -> Draw:
    """Draw the token that goes at `position`, and count it as seen."""
    if not np.isfinite(logits).all():
        return Draw(NOT_FINITE, now)
    scores = _adjusted(sampler, logits, position) if sampler["adjusts"] else logits
    if sampler["temperature"] > 0:
        scores = (scores.astype(np.float64) - scores.max()) / sampler["temperature"]
        noisy = scores + _gumbel(sampler["seed"], position, len(scores))
        scores = np.where(scores >= _floor(sampler, scores), noisy, -np.inf)
    token = int(scores.argmax())
    sampler["seen"][token] += 2
    sampler["history"][position : position + 1] = token

    if sampler["logprobs"] < 0:
        return Draw(token, now)
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64))
    best = np.argsort(-logits, kind="stable")[: sampler["logprobs"]]
    return Draw(token, now, float(logprobs[token]), {int(t): float(logprobs[t]) for t in best})


def _adjusted(sampler: Sampler, logits: NDArray[np.float32], position: int) -> NDArray[Any]:
    seen, penalty = sampler["seen"], sampler["repetition_penalty"]
    scores = logits + sampler["bias"]
    scores = np.where(seen, np.where(scores > 0, scores / penalty, scores * penalty), scores)
    count = (seen >> 1).astype(np.float32)
    charge = count * sampler["frequency_penalty"] + sampler["presence_penalty"]
    scores = np.where(count, scores - charge, scores)
    return np.asarray(np.where(position < sampler["banned"], BANNED, scores))


def _floor(sampler: Sampler, scores: NDArray[Any]) -> float:
    """The lowest score that top-k, then top-p, then min-p let through. The best score is 0."""
    kept = np.sort(scores)[::-1]
    if sampler["top_k"] > 0:
        kept = kept[kept >= kept[sampler["top_k"] - 1]]
    if sampler["top_p"] < 1:
        mass = np.exp(kept).cumsum()
        kept = kept[: np.searchsorted(mass, sampler["top_p"] * mass[-1]) + 1]
    return float(kept[np.exp(kept) >= sampler["min_p"]][-1])


def _gumbel(seed: int, position: int, count: int) -> NDArray[np.float64]:
    key = _mix(_mix(np.array([seed], np.uint64)) + GOLDEN * np.array([position], np.uint64))
    bits = _mix(key + GOLDEN * np.arange(count, dtype=np.uint64))
    # The winners come from near 0, where floats are dense, so even the rarest token has its chance.
    uniform = np.minimum((bits | 1) * 2.0**-64, 1 - 2.0**-24)
    return np.asarray(-np.log(-np.log1p(-uniform)))


def _mix(x: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's output function."""
    x = x + GOLDEN
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> 31)
