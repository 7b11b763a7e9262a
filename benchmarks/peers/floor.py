"""The floor: the time to read what a step must read, at the bandwidth of a large copy."""

import math
import time
from functools import cached_property

import numpy as np
import torch

from trtgen.models.checkpoint import Checkpoint

from harness.steps import Case, Outcome, Setup

COPIES = 10


class Floor:
    def __init__(self, setup: Setup) -> None:
        self.setup, spec = setup, Checkpoint(setup.model.source).spec
        looked_up = ["position_embedding.weight"] + ([] if spec.tied else ["embedding.weight"])
        read = (shape for name, shape in spec.weight_shapes().items() if name not in looked_up)
        self.weight_bytes = sum(map(math.prod, read)) * getattr(torch, setup.model.dtype).itemsize

    @cached_property
    def bandwidth(self) -> float:
        """Bytes read and written in a second."""
        device = self.setup.model.device
        size = 2**31 if device == "cuda" else 2**25
        source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=device)

        def timings() -> list[float]:
            target[0].item()  # waits for the device
            started = time.perf_counter()
            for _ in range(COPIES):
                target.copy_(source)
            target[0].item()
            return [(time.perf_counter() - started) / COPIES]

        return 2 * size / float(np.median(self.setup.repeat(timings)))

    def run(self, case: Case) -> Outcome:
        cache_bytes = case.batch * case.position * self.setup.model.token_bytes
        return Outcome([(self.weight_bytes + cache_bytes) / self.bandwidth], None)
