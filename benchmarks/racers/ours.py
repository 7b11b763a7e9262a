"""trtgen, through its public API."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from trtgen import Generator, build
from trtgen.engine.folder import Engine
from trtgen.executor.devices import choose_gpu
from trtgen.runtime.memory import cache_bytes

from machine import MIB, gpu_mib, lasting_gpu
from models import random_prompt
from racers import FED, STEPS, Case, Outcome, Race
from tables import Row

PLAIN = {"temperature": 0, "ignore_eos": True}
TOP_P, TURNS = {"temperature": 1, "top_p": 0.9}, 5
LONG_PROMPT = 512


class Trtgen:
    quantize: str | None = None

    def __init__(self, race: Race) -> None:
        self.race, model = race, race.model
        limits = {"max_context": race.max_context, "max_batch": max(c.batch for c in race.cases)}
        folder = race.folder / (self.quantize or model.name)
        build(model.source, folder, dtype=model.dtype, quantize=self.quantize, **limits)
        self.engine = Engine(folder)
        if (ordinal := choose_gpu(race.device)) is not None:
            lasting_gpu(ordinal)  # so that its context's memory can be left out
        self.context_mib = gpu_mib()
        self.generator = Generator(folder, race.device)

    def run(self, case: Case) -> Outcome:
        forced = {"logit_bias": {FED: 1e4}, "logprobs": 20, "max_new_tokens": 2}
        result = self.generator.generate([case.prompt] * case.batch, **PLAIN | forced)[-1]
        logprobs, best = np.full(self.engine.spec.vocabulary, np.nan), result.top_logprobs[1]
        logprobs[list(best)] = list(best.values())
        return Outcome(self.race.median(lambda: self.gaps(case)), logprobs)

    def gaps(self, case: Case, **options: Any) -> list[float]:
        options = PLAIN | {"max_new_tokens": STEPS} | options
        if case.batch > 1:
            return self.generator.generate([case.prompt] * case.batch, **options)[-1].timings.gaps
        times = [time.perf_counter() for _ in self.generator.stream(case.prompt, **options)]
        return np.diff(times).tolist()

    def first_token(self, idle: float = 0) -> list[float]:
        """Of a stream that goes on. Each prompt is new, so no cache can be reused."""
        prompt = random_prompt(min(LONG_PROMPT, self.race.max_context - STEPS), seed=None)
        if idle:  # the host's caches go cold
            time.sleep(idle)
        started = time.perf_counter()
        stream = self.generator.stream(prompt, max_new_tokens=STEPS, **PLAIN)
        first, *_ = (time.perf_counter() for _ in stream)
        return [first - started]

    def top_p_costs(self) -> Iterator[float]:
        """In turns, as a large model's step drifts by more than this."""
        for _ in range(TURNS):
            greedy, sampled = (np.median(self.gaps(self.race.cases[0], **o)) for o in ({}, TOP_P))
            yield sampled - greedy

    def extras(self) -> Row:
        race, weights = self.race, self.engine.weights.size
        return {
            "top_p_us": race.median(self.top_p_costs) * 1e6,
            "first_token_ms": race.median(self.first_token) * 1e3,
            "first_token_idle_ms": race.median(lambda: self.first_token(idle=0.02)) * 1e3,
            "gpu_mib": self.context_mib and gpu_mib() - self.context_mib,
            "weights_mib": weights / MIB,
            "weights_and_cache_mib": (weights + cache_bytes(self.engine)) / MIB,
        }


class Int8(Trtgen):
    quantize = "int8"
