"""A request, and its place on the device."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trtgen.runtime.options import Options
from trtgen.runtime.sampling import NOT_FINITE, Draw

Ending = Literal["stop", "length", "not finite"]


@dataclass(eq=False)
class Request:
    prompt: list[int]
    options: Options
    limit: int  # of new tokens
    streamed: bool = False  # someone sees its gaps
    seeded: bool = False  # the caller chose the seed
    scoring: bool = False  # it wants the prompt's logits, and no tokens
    logits: NDArray[np.float32] | None = None
    draws: list[tuple[Draw, float]] = field(default_factory=list)  # each with its time of arrival
    reused: int = 0  # the tokens of its prompt that were in a cache already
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
    last_chunk: tuple[int, int] = (0, 0)  # of its prompt: the start and the end

    @property
    def spent(self) -> bool:
        """Whether the steps that are launched are all that it needs."""
        last = min(len(self.request.prompt) + self.request.limit - 1, self.valid_up_to)
        return self.request.done or self.cached >= last

    @property
    def proven(self) -> int:
        """The positions that a finite draw came after. A NaN spreads to its whole chunk."""
        drew = len(self.tokens) > self.last_chunk[1] and self.tokens[-1] != NOT_FINITE
        return len(self.tokens) - 1 if drew else 0
