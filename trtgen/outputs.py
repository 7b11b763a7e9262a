"""What a Generator gives back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Chunk:
    """One new token."""

    text: str  # empty while a character is incomplete or a stop string may be starting
    token_id: int
    device_time: float = field(compare=False)  # when it was sampled: seconds on the device's clock
    finish_reason: FinishReason | None = None  # set on the last chunk
    logprob: float | None = None  # these two with the option `logprobs`
    top_logprobs: dict[int, float] | None = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Timings:
    """Times are in seconds."""

    time_to_first_token: float | None  # from the call; None if there was no token
    gaps: list[float] = field(repr=False)  # between tokens, as they reached the host
    device_gaps: list[float] = field(repr=False)  # between tokens, on the device's own clock
    acceptance_rate: float | None = None  # of speculation's proposals, if there were any


@dataclass(frozen=True)
class Result:
    """A finished request. The text and the token ids are the new ones only."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = field(compare=False)  # of the prompt, which were not computed again
    timings: Timings = field(compare=False)
    logprobs: list[float] | None = None  # these two with the option `logprobs`
    top_logprobs: list[dict[int, float]] | None = None

    def __str__(self) -> str:
        return self.text
