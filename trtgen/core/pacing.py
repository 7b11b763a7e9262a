"""Handing out a stream's tokens at the rhythm in which the GPU sampled them.

The GPU's steps agree to a few microseconds. The Python between a step's end and the caller does
not: with cold caches or an interrupt it takes tens of microseconds more. So each token is held
until a fixed time after it was sampled. The GPU runs on meanwhile, and no throughput is lost.
"""

import math

MARGIN = 120e-6  # seconds from a token's arrival to its release
DRIFT = 0.2e-6  # seconds a token that the two clocks may drift apart


class Pacer:
    def __init__(self) -> None:
        self._quickest = math.inf  # from the device's clock to ours, by the quickest token so far

    def release_time(self, sampled: float, arrived: float) -> float:
        self._quickest = min(self._quickest + DRIFT, arrived - sampled)
        return sampled + self._quickest + MARGIN
