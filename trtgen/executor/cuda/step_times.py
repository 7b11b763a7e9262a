"""How long each kind of step takes on this GPU. The scheduler plans with these estimates."""

import numpy as np

from trtgen.executor.cuda.shapes import PaddedShapes
from trtgen.executor.known_text import known_text
from trtgen.executor.limits import bucket_for
from trtgen.executor.protocol import DrafterInfo, Executor
from trtgen.step.batch import Batch
from trtgen.step.shape import ProposalShape

TIMED_CONTEXT = 256


class StepTimes:
    """Estimates of a step's time. Each bucket is measured once, at load."""

    def __init__(self, executor: Executor, attention_share: float) -> None:
        self._executor = executor
        self._limits = limits = executor.limits
        self._shapes = PaddedShapes(limits)
        self._text = known_text([0] * min(TIMED_CONTEXT, limits.max_context), limits)
        # These two hold multiples of the time of a plain decoding step.
        self._updating: dict[int, float] = {}
        self._speculative: dict[ProposalShape, float] = {}
        if executor.drafter:
            self._time_speculation(executor.drafter)
        self._plain = {size: self._time_bucket(size) for size in limits.buckets}
        self._pair = attention_share * self._plain[limits.max_tokens] / limits.max_tokens

    def plain(self, num_tokens: int, num_pairs: int = 0) -> float:
        return self._plain[bucket_for(num_tokens, self._limits.buckets)] + num_pairs * self._pair

    def speculative(self, num_sequences: int, num_drafts: int) -> float:
        pad = self._shapes.pad_rows
        if num_drafts:
            factor = self._speculative[ProposalShape.padded(num_sequences, num_drafts, pad)]
        else:
            factor = self._updating[pad(num_sequences)]
        return factor * self.plain(num_sequences)

    def _time_bucket(self, size: int) -> float:
        *_, spans = self._text.mixed(size) if size > 1 else self._text.decoding(1)
        return self._time(Batch(spans), runs=4 if size <= TIMED_CONTEXT else 2)

    def _time_speculation(self, drafter: DrafterInfo) -> None:
        decoding = {}
        for num_rows in self._limits.row_buckets:
            *_, spans = self._text.decoding(num_rows)
            decoding[num_rows] = self._time(Batch(spans))
            updating = self._time(Batch(spans, updates_drafter=True))
            self._updating[num_rows] = max(1, updating / decoding[num_rows])
        for shape, num_sequences in self._shapes.proposals(drafter).items():
            *_, spans = self._text.verifying(num_sequences, shape.num_drafts, proposes=True)
            batch = Batch(spans, verifies=True, updates_drafter=True, num_drafts=shape.num_drafts)
            self._speculative[shape] = self._time(batch) / decoding[shape.num_sequences]

    def _time(self, batch: Batch, runs: int = 4) -> float:
        """Time a step on the GPU's clock, from the end of one run of it to the end of the next."""
        for _ in range(runs):
            self._executor.submit(batch)
        ends = [self._executor.collect().samples[0].device_time for _ in range(runs)]
        return max(float(np.diff(ends).min()), 1e-6)
