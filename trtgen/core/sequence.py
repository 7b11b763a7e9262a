"""A request's state inside the core."""

from array import array
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.adapter import LoraAdapter
from trtgen.kernels.sampling.sampler import DEAD_END, NOT_FINITE, TOO_COMPLEX, Sample, Sampler
from trtgen.request import Ending, Receiver, Request, RequestOutput, RequestStats
from trtgen.structured.guide import Guide

ERRORS: dict[int, Ending] = {
    NOT_FINITE: "not_finite",
    DEAD_END: "dead_end",
    TOO_COMPLEX: "too_complex",
}


@dataclass(slots=True)
class SequenceBlocks:
    """A sequence's part of the KV cache. Only the KV cache manager changes it."""

    table: "array[int]" = field(default_factory=lambda: array("i"))
    hashes: list[bytes] = field(default_factory=list)  # The prefix hashes computed so far.
    num_allocated: int = 0  # The positions below this need no more blocks of either kind.
    num_cached_blocks: int = 0  # The leading blocks that the prefix cache has seen.
    long_rope: bool = False  # The keys are those of a sequence past the LongRoPE threshold.

    # These are for hybrid models. See kv_cache/hybrid.py.
    hybrid_table: "array[int] | None" = None
    num_freed_hybrid: int = 0  # The leading entries of `hybrid_table` that have been freed.
    prefix_boundaries: tuple[int, ...] = ()  # Each is a number of blocks.
    num_prefill_tokens: int = 0  # The sequence's length when it was admitted.


class Sequence:
    """A request that is waiting or running, and the source of its outputs.

    The first group of attributes is the request's progress, which outlasts a preemption or a
    restart of the loop. The second group describes the device, and is rebuilt from the first.
    """

    def __init__(
        self,
        request: Request,
        receiver: Receiver,
        guide: Guide | None,
        adapter: LoraAdapter | None = None,
    ) -> None:
        self.request = request
        self.adapter = adapter
        self.guide = guide  # The source of grammar masks, if the request is masked.
        self.sampler = Sampler.of(request.params)
        self.max_length = len(request.prompt) + request.params.max_new_tokens
        self.tokens = list(request.prompt)  # The prompt, and the new tokens collected so far.
        self.num_scored = 0  # The prompt's scores or rows of logits collected so far.
        self.ending: Ending | None = None
        self.finished = False  # The sequence has a finish reason or an error, or was aborted.
        self.stats = RequestStats()
        self.queued_at: float | None = perf_counter()  # None once it has been admitted.
        self._prompt_length = len(request.prompt)
        self._stop_tokens = request.params.stop_token_ids
        self._receiver = receiver
        self._unsent: RequestOutput | None = None
        self._forget_device()

    def _forget_device(self) -> None:
        self.blocks = SequenceBlocks()
        self.slot = 0
        # A span has these tokens if the device reads its one token from the slot. See `Span`.
        self.in_slot = [~0]
        self.rope_offset = 0  # With M-RoPE, images take fewer positions than they have tokens.
        self.is_prefilling = True  # No step has sampled for the sequence since its admission.
        # The positions that submitted steps fill if no draft in flight is accepted: a lower bound.
        self.num_computed = 0
        # The drafts that steps in flight verify. Adding them to the above gives the upper bound.
        self.num_unverified = 0
        self.num_pending = 0  # The steps in flight that sample for the sequence.

    def restart(self) -> None:
        """Recover from an exception at any point of a step, after which the device is reset."""
        if self._unsent:
            self._publish(self._unsent)
        self._forget_device()
        if self.guide:
            self.guide.forget()

    def start(self, slot: int) -> None:
        """Note that the sequence was admitted, for the first time or after a preemption."""
        self.slot = slot
        self.in_slot = [~slot]
        self.is_prefilling = True
        if self.queued_at is not None:
            waited = perf_counter() - self.queued_at
            self.stats = RequestStats(num_cached_tokens=self.num_computed, queue_seconds=waited)
            self.queued_at = None

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self._prompt_length :]

    @property
    def needs_every_row(self) -> bool:
        """Tell whether the prompt's scores or logits are missing, which rules out cache hits."""
        return self.request.returns_logits or self.num_scored < self.request.num_scores

    @property
    def prefill_end(self) -> int:
        """Where the last prompt chunk ends. Scoring a prompt does not need its last token."""
        if self.request.params.max_new_tokens or self.request.returns_logits:
            return len(self.tokens)
        return len(self.tokens) - 1

    def add_sample(self, sample: Sample, now: float) -> None:
        """Add one sample. This runs for each token, so it does the usual case without a call."""
        token = sample.token
        length = len(self.tokens)
        if token < 0 or token in self._stop_tokens or length + 1 == self.max_length:
            self.add_samples([sample], now)
            return
        start = length - self._prompt_length
        output = RequestOutput(self.request.id, start, (sample,), now, self.stats)
        self._unsent = output
        self.tokens.append(token)
        self._receiver(output)
        self._unsent = None

    def add_samples(self, samples: list[Sample], now: float) -> None:
        """Add the samples up to the first that ends the request."""
        samples, ending = _until_error(samples)
        for count, sample in enumerate(samples, 1):
            is_stop = sample.token in self._stop_tokens
            if is_stop or len(self.tokens) + count == self.max_length:
                ending = "stop" if is_stop else "length"
                samples = samples[:count]
                break
        start = len(self.tokens) - self._prompt_length
        self._publish(RequestOutput(self.request.id, start, samples, now, self.stats, ending))

    def add_scores(
        self, start: int, scores: list[Sample], logits: NDArray[np.float32] | None, now: float
    ) -> None:
        """Add the scores or logits of the prompt chunk at `start`.

        With logits, the samples only tell whether each row is finite.
        """
        num_known = self.num_scored - start  # A preempted sequence computes its prompt again.
        if num_known >= len(scores):
            return
        scores, ending = _until_error(scores[num_known:])
        if self.num_scored + len(scores) == self.prefill_end:
            ending = "length"
        output = RequestOutput(self.request.id, self.num_scored, (), now, self.stats, ending)
        if logits is None:
            output.scores = scores
        else:
            output.logits = logits[num_known : num_known + len(scores)].data
        self._publish(output)

    def _publish(self, output: RequestOutput) -> None:
        """Apply an output to the sequence and send it. `restart` repeats an interrupted call."""
        self._unsent = output
        if output.samples:
            start = self._prompt_length + output.start
            self.tokens[start:] = [sample.token for sample in output.samples]
        elif rows := output.scores or output.logits:
            self.num_scored = output.start + len(rows)
        if output.ending:
            self.ending = output.ending
            self.finished = True
        self._receiver(output)
        self._unsent = None


def _until_error(samples: list[Sample]) -> tuple[list[Sample], Ending | None]:
    """Return the samples before the first that stands for an error, and that error."""
    for index, sample in enumerate(samples):
        if sample.token < 0:
            return samples[:index], ERRORS[sample.token]
    return samples, None
