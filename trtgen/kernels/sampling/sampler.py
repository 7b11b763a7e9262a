"""A request's sampling parameters as the sampler reads them, and the samples that it gives back."""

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

# A sample holds one of these in place of a token.
NOT_FINITE = -1  # A logit is NaN or infinite.
DEAD_END = -2  # The mask allows no token.
TOO_COMPLEX = -3  # The mask could not be computed.
REJECTED = -4  # An earlier draft of the same span was wrong.

MAX_BIAS = 1e30

# A token's id, and then `struct TokenPenalty` of choose.cuh. The lowest bit of `seen` says that the
# token is in the prompt. The other bits count how often it was generated. If that count is
# negative, the token is banned before the position with that absolute value.
TOKEN_PENALTY = np.dtype([("token", "i4"), ("bias", "f4"), ("seen", "i4")])
Penalties = NDArray[np.void]

# A mask has a bit for each token, from the lowest bit of its first byte on. Tokens with a 1 may be
# sampled. If bans leave none of them, the mask wins.
Mask = bytes | memoryview
Masks = Mapping[int, Mask]  # The key is the index of the sample in its step.


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


class Sample(msgspec.Struct, array_like=True, gc=False):
    """One sampled token. Requests keep many, so the garbage collector does not track them."""

    token: int
    device_time: float  # When it was sampled, in seconds on the device's clock.
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


@dataclass(frozen=True, slots=True)
class Sampler:
    params: SamplingParams
    has_penalties: bool  # Masks, a logit bias and bans count as penalties too.
    packed: bytes  # This is `struct Sampler` in choose.cuh.

    @classmethod
    def of(cls, params: SamplingParams) -> Self:
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        has_bans = params.banned or params.min_length or params.masked
        has_penalties = penalties != (1, 0, 0) or bool(params.logit_bias or has_bans)
        packed = struct.pack(
            "<Q6f3i",
            params.seed,
            params.temperature,
            params.top_p,
            params.min_p,
            *penalties,
            params.top_k,
            -1 if params.logprobs is None else params.logprobs,
            has_penalties,
        )
        return cls(params, has_penalties, packed)

    def penalties(self, prompt: Sequence[int], output: Sequence[int]) -> Penalties:
        """List the tokens that have a bias, a count or a ban once `output` has been generated."""
        seen = self._seen(prompt, output)
        biases = {**dict.fromkeys(seen, 0.0), **self.params.logit_bias}  # `seen` keeps its order.
        rows = np.zeros(len(biases), TOKEN_PENALTY)
        rows["token"] = np.fromiter(biases, np.int32)
        rows["bias"] = np.fromiter(biases.values(), float).clip(-MAX_BIAS, MAX_BIAS)
        rows["seen"][: len(seen)] = np.fromiter(seen.values(), np.int32)
        return rows

    def _seen(self, prompt: Sequence[int], output: Sequence[int]) -> Counter[int]:
        seen = Counter[int]()
        if self.params.repetition_penalty != 1:
            seen.update(set(prompt))
        generated = Counter(output)
        for token, num_banned in self.params.banned_after(len(prompt)).items():
            # A mask may have overruled the ban, and the token is then banned no longer.
            if num_banned > len(output) and token not in generated:
                seen[token] -= 2 * min(len(prompt) + num_banned, 2**30)
        seen.update({token: 2 * count for token, count in generated.items()})
        return seen


GREEDY = Sampler.of(SamplingParams())


@cache
def scorer(logprobs: int) -> Sampler:
    """Return the sampler for a span that scores its targets."""
    return Sampler.of(SamplingParams(logprobs=logprobs))
