"""What the speed benchmark asks of a peer.

Making one from a `Setup` does the slow preparation. Then `run(case)` gives an `Outcome`.
"""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from numpy.typing import NDArray

from harness.models import Model, random_prompt

STEPS = 40  # of each request that is timed
FED = 7  # the token whose step gives the logits that are compared


class Case(NamedTuple):
    batch: int
    position: int  # in the middle of the timed steps

    @property
    def prompts(self) -> list[list[int]]:
        """They all differ, so that prefix caching shares no block between them."""
        length = self.position - STEPS // 2
        return [random_prompt(length, (*self, row)) for row in range(self.batch)]

    @property
    def prompt(self) -> list[int]:
        """The last. Peers that share nothing between rows may run it in all of them."""
        return self.prompts[-1]


class Outcome(NamedTuple):
    steps: list[float]  # in seconds
    logprobs: NDArray | dict[int, float] | None  # after the last prompt and FED: all, or the best


class Setup(NamedTuple):
    model: Model
    cases: list[Case]
    seconds: float  # each case is repeated for this long
    folder: Path  # for the baseline's engines

    def window(self, case: Case) -> int:
        """The positions in a static KV cache: a power of two, or the model's whole context."""
        return min(self.model.positions, 1 << (case.position + STEPS // 2 - 1).bit_length())

    @property
    def max_context(self) -> int:
        return max(map(self.window, self.cases))

    def repeat(self, timings: Callable[[], Iterable[float]]) -> list[float]:
        started, pooled = time.perf_counter(), []
        while not pooled or time.perf_counter() - started < self.seconds:
            pooled += timings()
        return pooled
