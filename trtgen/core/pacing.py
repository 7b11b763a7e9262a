"""Pacing: handing out a lone stream's tokens at the rhythm in which the GPU sampled them.

The GPU's steps agree to a few microseconds. The Python between a step's end and the caller does
not: with cold caches or an interrupt it takes tens of microseconds more. So each token is held
until a fixed time after it was sampled. The GPU runs on meanwhile, and no throughput is lost.
"""

import math

MARGIN = 120e-6  # The seconds from a token's arrival at the host to its release.
DRIFT = 0.2e-6  # The seconds by which the device's clock and the host's may drift for each token.


class Pacer:
    def __init__(self) -> None:
        # The host's clock minus the device's, as shown by the token that arrived most quickly.
        self._clock_offset = math.inf

    def release_time(self, sampled: float, arrived: float) -> float:
        """Return when to release a token. Only `sampled` is on the device's clock."""
        self._clock_offset = min(self._clock_offset + DRIFT, arrived - sampled)
        return sampled + self._clock_offset + MARGIN
