"""The contestants of the speed benchmark. All are greedy and ignore end tokens.

Making one does the slow preparation. Then `run(case)` gives an `Outcome`.
"""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import Buckets

from models import Model, random_prompt

STEPS = 40  # of each request that is timed
FED = 7  # the token whose step gives the logits that are compared


class Case(NamedTuple):
    batch: int
    position: int  # in the middle of the timed steps

    @property
    def prompt(self) -> list[int]:
        return random_prompt(self.position - STEPS // 2)


class Outcome(NamedTuple):
    step: float  # the median, in seconds
    logprobs: NDArray[np.float32]  # after the prompt and FED, in the last row; NaN if not known


class Race(NamedTuple):
    model: Model
    device: str
    cases: list[Case]
    max_context: int
    seconds: float  # each case is repeated for this long
    folder: Path  # for this run's engines

    def window(self, case: Case) -> int:
        """The positions that trtgen's attention reads."""
        return Buckets(1, self.max_context).decode(1, case.position + STEPS // 2).window

    def median(self, timings: Callable[[], Iterable[float]]) -> float:
        started, pooled = time.perf_counter(), []
        while not pooled or time.perf_counter() - started < self.seconds:
            pooled += timings()
        return float(np.median(pooled))
