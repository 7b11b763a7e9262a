"""A request's options in the form that the sampler reads, and what it gives back."""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from trtgen.sampling_params import SamplingParams

# In place of a token: a logit is not finite, a mask allows nothing, or it could not be computed.
NOT_FINITE, DEAD_END, TOO_COMPLEX = -1, -2, -3
REJECTED = -4  # In place of a token: an earlier draft of the same span was wrong.
MAX_BIAS = 1e30

# `struct Adjustment` in choose.cuh, behind its token. `seen` is 1 for a token of the prompt, plus
# twice the times that it was generated, or minus twice the first position at which it may go.
ADJUSTMENT = np.dtype([("token", "i4"), ("bias", "f4"), ("seen", "i4")])
Penalties = NDArray[np.void]

# A mask has a bit for each token, from the lowest bit of its first byte on. Those with a 1 may be
# sampled, and if bans leave none of them, the mask wins.
Mask = bytes | memoryview
Masks = Mapping[int, Mask]  # by the number of the sample in its step


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


class Sample(msgspec.Struct, array_like=True, gc=False):
    """Requests keep one for each token, so the garbage collector must not count them."""

    token: int
    device_time: float  # seconds, on the clock of the device that sampled it
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


@dataclass(frozen=True, slots=True)
class Sampler:
    params: SamplingParams
    has_penalties: bool  # whether it has masks, biases, bans or penalties
    packed: bytes  # `struct Sampler` in choose.cuh

    @classmethod
    def of(cls, p: SamplingParams) -> Self:
        penalties = p.repetition_penalty, p.presence_penalty, p.frequency_penalty
        bans = p.banned or p.min_length or p.masked
        has_penalties = penalties != (1, 0, 0) or bool(p.logit_bias or bans)
        numbers = p.temperature, p.top_p, p.min_p, *penalties
        integers = p.top_k, -1 if p.logprobs is None else p.logprobs, has_penalties
        return cls(p, has_penalties, struct.pack("<Q6f3i", p.seed, *numbers, *integers))

    def penalties(self, prompt: Sequence[int], output: Sequence[int]) -> Penalties:
        """For each token that has any, once the request has generated `output`."""
        params, seen, counts = self.params, Counter[int](), Counter(output)
        if params.repetition_penalty != 1:
            seen.update(set(prompt))
        for token, count in params.banned_after(len(prompt)).items():
            if count > len(output) and token not in counts:  # a mask may have overruled the ban
                seen[token] -= 2 * min(len(prompt) + count, 2**30)
        seen.update({token: 2 * count for token, count in counts.items()})
        biases = {**dict.fromkeys(seen, 0.0), **params.logit_bias}  # those in `seen` come first
        rows = np.zeros(len(biases), ADJUSTMENT)
        rows["token"] = np.fromiter(biases, np.int32)
        rows["bias"] = np.fromiter(biases.values(), float).clip(-MAX_BIAS, MAX_BIAS)
        rows["seen"][: len(seen)] = np.fromiter(seen.values(), np.int32)
        return rows


GREEDY = Sampler.of(SamplingParams())


@cache
def scorer(logprobs: int) -> Sampler:
    """For a span with targets."""
    return Sampler.of(SamplingParams(logprobs=logprobs))
