"""A request, and its place on the device."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trtgen.runtime.prospects import Prospects
from trtgen.runtime.sampling import NOT_FINITE, Draw
from trtgen.sampling_params import SamplingParams

Ending = Literal["stop", "length", "not finite"]


@dataclass(eq=False)
class Request:
    prompt: list[int]
    options: SamplingParams
    limit: int  # of new tokens
    streamed: bool = False  # someone sees its gaps
    seeded: bool = False  # the caller chose the seed
    scoring: bool = False  # it wants the prompt's logits, and no tokens
    logits: NDArray[np.float32] | None = None
    draws: list[tuple[Draw, float]] = field(default_factory=list)  # each with its time of arrival
    reused: int = 0  # the tokens of its prompt that were in a cache already
    speculates: bool = True  # if the engine does
    proposed: int = 0
    accepted: int = 0
    cancelled: bool = False

    def ending(self, count: int) -> Ending | None:
        """Why the request ends after its first `count` draws, if it does."""
        token = self.draws[count - 1][0].token if count else None
        if token == NOT_FINITE:
            return "not finite"
        if token in self.options.stop_token_ids:
            return "stop"
        return "length" if count >= self.limit else None

    @property
    def done(self) -> bool:
        if self.scoring:
            return self.cancelled or self.logits is not None
        return self.cancelled or self.ending(len(self.draws)) is not None


@dataclass(eq=False)
class Slot:
    """A request that holds a row, or whose cache is still in one."""

    request: Request
    tokens: list[int]  # those that are known
    valid_up_to: float  # past this length, its cache must be computed again
    cached: int = 0  # the positions that launched steps fill
    unsure: int = 0  # more positions that they fill, if their proposals are accepted
    drafted: int = 0  # the positions that are surely in a draft's cache
    last_chunk: tuple[int, int] = (0, 0)  # of its prompt: the start and the end
    prospects: Prospects = field(default_factory=Prospects)

    @property
    def reach(self) -> int:
        return self.cached + self.unsure

    @property
    def remaining(self) -> float:
        """The most steps that it needs after those that are launched."""
        last = min(len(self.request.prompt) + self.request.limit - 1, self.valid_up_to)
        return last - self.cached

    @property
    def spent(self) -> bool:
        return self.request.done or self.remaining <= 0

    @property
    def proven(self) -> int:
        """The positions that a finite draw came after. A NaN spreads to its whole chunk."""
        drew = len(self.tokens) > self.last_chunk[1] and self.tokens[-1] != NOT_FINITE
        return len(self.tokens) - 1 if drew else 0
