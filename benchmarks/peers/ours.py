"""trtgen's steps, through only that public API which the baseline has too."""

import time
import zlib

import numpy as np

import trtgen
from trtgen import Generator

from harness.models import GREEDY
from harness.steps import FED, STEPS, Case, Outcome, Setup

SPARE_TOKENS = 128  # in the KV cache, for each sequence


class Trtgen:
    """With default settings, but for a KV cache that holds every case."""

    quantize: str | None = None

    def __init__(self, setup: Setup) -> None:
        self.setup, model = setup, setup.model
        context = setup.max_context if self.quantize else None  # both must fit on the GPU
        needs = (case.batch * (setup.window(case) + SPARE_TOKENS) for case in setup.cases)
        memory = max((context or model.positions) + SPARE_TOKENS, *needs) * model.token_bytes
        settings = {"quantize": self.quantize, "max_context": context, "kv_cache_memory": memory}
        self.generator = Generator(model.source, model.device, **settings, **model.settings)

    def run(self, case: Case) -> Outcome:
        """The first call also leaves the prompts in the prefix cache, so later ones are quick."""
        prompts, forced = case.prompts, {"logit_bias": {FED: 1e4}, "logprobs": 20}
        result = self.generator.generate(prompts, max_new_tokens=2, **GREEDY, **forced)[-1]
        if case.batch == 1:
            steps = self.setup.repeat(lambda: self.stream(prompts[0]))
        else:
            count = min(STEPS + case.batch, self.setup.window(case) - len(prompts[0]))
            steps = self.setup.repeat(lambda: self.full_batch(prompts, count))
        return Outcome(steps, result.top_logprobs[1])

    def stream(self, prompt: list[int]) -> list[float]:
        stream = self.generator.stream(prompt, max_new_tokens=STEPS, **GREEDY)
        return np.diff([time.perf_counter() for _ in stream]).tolist()

    def full_batch(self, prompts: list[list[int]], count: int) -> list[float]:
        """Only the steps in which every sequence decodes."""
        timings = [
            r.timings for r in self.generator.generate(prompts, max_new_tokens=count, **GREEDY)
        ]
        times = [np.cumsum([each.time_to_first_token, *each.gaps]) for each in timings]
        latest, end = max(times, key=lambda t: t[0]), min(t[-1] for t in times)
        if not (steps := np.diff(latest[latest <= end]).tolist()):
            raise RuntimeError("The first sequence ended before the last one began.")
        return steps


class Int8(Trtgen):
    quantize = "int8"


class Baseline(Trtgen):
    """It takes its limits at `build`. Its engine is kept, as its plans take minutes to build."""

    def __init__(self, setup: Setup) -> None:
        self.setup, model = setup, setup.model
        batch = max(case.batch for case in setup.cases)
        settings = {"dtype": model.dtype, "max_context": setup.max_context, "max_batch": batch}
        key = zlib.crc32(repr((trtgen.__file__, model, settings)).encode())
        if not ((folder := setup.folder / f"{model.name}-{key:x}") / "trtgen.json").exists():
            trtgen.build(model.source, folder, **settings)
        self.generator = Generator(folder, model.device)
