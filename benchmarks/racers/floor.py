"""The floor: the time to read what a step must read, at the bandwidth of a large copy."""

import math
import time

import numpy as np

from trtgen.models.spec import Spec

from racers import Case, Race

COPIES = 10


class Copier:
    def __init__(self, race: Race) -> None:
        self.race = race

    def bandwidth(self) -> float:
        """Bytes read and written in a second."""
        import torch

        size = 2**31 if self.race.device == "cuda" else 2**25
        source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=self.race.device)

        def timings() -> list[float]:
            target[0].item()  # waits for the device
            started = time.perf_counter()
            for _ in range(COPIES):
                target.copy_(source)
            target[0].item()
            return [(time.perf_counter() - started) / COPIES]

        return 2 * size / self.race.median(timings)


def bytes_read(spec: Spec, dtype: str, case: Case) -> int:
    shapes = spec.weight_shapes()
    looked_up = ["position_embedding.weight"] + ([] if spec.tied else ["embedding.weight"])
    weights = sum(math.prod(shape) for name, shape in shapes.items() if name not in looked_up)
    cache = case.batch * case.position * 2 * spec.layers * spec.kv_heads * spec.head_dim
    return (weights + cache) * np.dtype(dtype).itemsize
