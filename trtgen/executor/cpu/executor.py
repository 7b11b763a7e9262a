"""Sampling on the CPU, around a model. A step runs when it is submitted."""

import time
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Protocol

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trtgen import host
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import DrafterInfo, Model
from trtgen.kernels.sampling.reference import PenaltyState, sample
from trtgen.kernels.sampling.sampler import Mask, Masks, Sample
from trtgen.kernels.span import Span
from trtgen.step.batch import Batch, StepOutput

# Nothing is padded, so these only bound a step and its checks.
SIZES = (1, 8, 64, 128, 256, 512, 1024)


class CpuModel(Model, Protocol):
    def allocate(self, limits: Limits) -> None:
        """Make the KV cache."""

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """The logits of the tokens that are sampled after."""


class CpuExecutor:
    device = "cpu"
    drafter: DrafterInfo | None = None
    depth = 1  # running ahead would only delay tokens

    def __init__(self, model: CpuModel) -> None:
        self.model, self.vocabulary, self.limits = model, model.vocabulary, model.limits
        self._last_sampled: dict[int, int] = {}
        self._penalties: dict[int, PenaltyState] = {}
        self._outputs: deque[StepOutput] = deque()
        self._unsampled: tuple[list[Span], NDArray[np.float32], float] | None = None
        # The seconds of a step with one token, by each of the latest steps. One may have been late.
        self._units = deque([1e-3], maxlen=5)

    def free_bytes(self) -> int:
        return host.free_memory()

    def start(self, limits: Limits) -> None:
        self.limits = limits
        self.model.allocate(limits)

    def submit(self, batch: Batch) -> None:
        started = time.perf_counter()
        for slot, penalties in batch.penalties.items():
            self._penalties[slot] = PenaltyState(self.vocabulary, penalties)
        spans = [
            replace(span, tokens=[self._last_sampled[span.slot], *span.tokens[1:]])
            if span.tokens[0] < 0
            else span
            for span in batch.spans
        ]
        logits = self.model.forward(spans)
        self._logits = logits.copy() if batch.returns_logits else None
        self._unsampled = spans, logits, time.perf_counter() - started
        if not batch.masked:
            self.sample({})

    def sample(self, masks: Masks) -> None:
        assert self._unsampled
        (spans, logits, seconds), self._unsampled = self._unsampled, None
        started, samples = time.perf_counter(), list[Sample]()
        for span in spans:
            rows = range(len(samples), len(samples) + span.num_samples)
            samples += self._sample(span, logits[len(samples) :], [masks.get(row) for row in rows])
        self._outputs.append(StepOutput(samples, self._logits))
        cost = _cost(sum(len(span.tokens) for span in spans))
        self._units.append((seconds + time.perf_counter() - started) / cost)

    def collect(self) -> StepOutput:
        return self._outputs.popleft()

    def ready(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def seconds(self, tokens: int, pairs: int = 0) -> float:
        return median(self._units) * _cost(tokens)

    def speculative_seconds(self, num_sequences: int, num_drafts: int) -> float:
        return self.seconds(num_sequences * (1 + num_drafts))

    def drafts(self, slot: int) -> list[int]:
        return []

    def spare_rows(self) -> int:
        return 0  # they would take more memory for logits, and save no time

    def scoring_seconds(self, rows: int, logprobs: int) -> float:
        return 0  # `seconds` follows the latest steps, whatever they did

    def reset(self) -> None:
        self._outputs.clear()
        self._unsampled = None

    def close(self) -> None:
        vars(self).pop("model", None)

    def _sample(
        self, span: Span, logits: NDArray[np.float32], masks: list[Mask | None]
    ) -> list[Sample]:
        penalties = (
            self._penalties[span.slot] if span.num_samples and span.sampler.has_penalties else None
        )
        first = len(span.tokens) - span.num_samples + 1
        params, samples = span.sampler.params, []
        for row, mask in enumerate(masks):
            position, drafts = span.start + first + row, span.tokens[first : first + row]
            target = span.targets[row] if span.targets else None
            samples.append(sample(params, logits[row], position, penalties, drafts, mask, target))
        if span.num_samples == 1:
            self._last_sampled[span.slot] = token = max(samples[0].token, 0)
            if penalties:
                penalties.count(token)
        return samples


def _cost(tokens: int) -> float:
    """In steps of one token. Products with more must first rearrange the weights."""
    return 1 if tokens == 1 else 2 + tokens / 16
