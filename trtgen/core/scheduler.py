"""Continuous batching: which tokens go into the next step, and who gets its samples."""

import time
from collections import deque
from typing import NamedTuple

from trtgen.core.kv_cache import BlockPool
from trtgen.core.sequence import Sequence
from trtgen.core.speculation import Speculation
from trtgen.executor.limits import bucket_for
from trtgen.executor.protocol import Batch, Executor, StepOutput
from trtgen.kernels.attention.tiles import MAX_CHUNKS
from trtgen.kernels.sampling.sampler import NOT_FINITE, Sample
from trtgen.kernels.span import BLOCK_SIZE, Span

FEWEST_PROMPT_TOKENS = 96  # each step has room for these, whatever the gap budget


class Step(NamedTuple):
    batch: Batch
    sequences: list[Sequence]  # one for each span
    seconds: float  # an estimate


class Scheduler:
    """A step takes a token of each sequence that decodes, and then chunks of prompts, oldest first.

    While a stream runs, those chunks may add only `gap_budget` seconds to a step (chunked prefill).
    When blocks run out, the newest sequence is preempted: it waits, and is later computed again.
    """

    def __init__(
        self,
        executor: Executor,
        gap_budget: float | None,
        prefix_caching: bool,
        speculation: Speculation | None,
    ) -> None:
        self._executor, self._limits = executor, executor.limits
        self._gap_budget, self._speculation = gap_budget, speculation
        self.pool = BlockPool(self._limits.blocks, prefix_caching)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self._slots = list(reversed(range(self._limits.max_batch)))
        self._in_flight = 0
        self._verifying = False  # the latest step has drafts, so the next depends on its result

    def schedule(self) -> Step | None:
        """None means that there is nothing to do before the next `update`."""
        if self._verifying:
            return None
        decoding, prefilling = self._sort_running()
        drafts: dict[Sequence, list[int]] = {}
        if self._speculation:
            if (counts := self._speculation.wanted(decoding)) and self._in_flight:
                return None  # drafts follow on the latest token, which the host must know
            counts = {s: n for s, n in counts.items() if self.pool.grow(s, s.computed + 1 + n)}
            drafts = self._speculation.drafts(decoding, counts)
            self._verifying = bool(drafts)

        batch, sequences = Batch(), decoding
        for sequence in decoding:
            latest = ~sequence.slot if sequence.pending else sequence.tokens[-1]
            tokens = [latest, *drafts[sequence]] if sequence in drafts else [latest]
            self._add(batch, sequence, tokens, samples=len(tokens))
        size, pairs = len(decoding) + sum(map(len, drafts.values())), 0
        if prefilling or self.waiting:
            size, pairs = self._add_prompts(batch, sequences, prefilling, size, len(drafts))
        if not sequences:
            return None
        self._in_flight += 1
        return Step(batch, sequences, self._executor.seconds(size, pairs))

    def update(self, step: Step, output: StepOutput) -> None:
        """Hand out the samples of the oldest step."""
        self._in_flight, self._verifying = self._in_flight - 1, False
        now, row = time.perf_counter(), 0
        for sequence, span in zip(step.sequences, step.batch.spans, strict=True):
            first, row = row, row + span.samples
            if sequence.logits is not None:
                assert output.logits is not None
                sequence.logits[span.start : span.start + span.samples] = output.logits[first:row]
                sequence.scored = span.start + span.samples
                sequence.finished = sequence.scored == len(sequence.prompt)
            elif span.samples:
                sequence.pending -= 1
                if sequence.finished:  # this step ran ahead of a stop
                    continue
                sequence.append(output.samples[first], now)
                if span.samples > 1:
                    self._accept(sequence, span, output.samples[first + 1 : row], now)
                if len(sequence.tokens) > len(sequence.hashes) * BLOCK_SIZE:
                    self.pool.cache(sequence, min(sequence.computed, len(sequence.tokens) - 1))

    def _sort_running(self) -> tuple[list[Sequence], list[Sequence]]:
        """Those that can decode, each with a block for its token, and those with a prompt to go."""
        for sequence in [s for s in self.running if s.finished or s.cancelled]:
            self._release(sequence)
        decoding, prefilling = [], []
        for sequence in self.running.copy():
            computed, known = sequence.computed, len(sequence.tokens)
            if not sequence.block_table:  # it has just been preempted
                continue
            if sequence.logits is not None or computed < known - 1:
                prefilling += [sequence] * (computed < known)
            elif len(sequence.samples) + sequence.pending >= sequence.limit:
                continue
            elif computed >= self._limits.stable_length and not sequence.long:
                self._preempt(sequence)  # all its positions turn by other angles from now on
            elif computed < len(sequence.block_table) * BLOCK_SIZE or self._make_room(sequence):
                decoding.append(sequence)
        return decoding, prefilling

    def _make_room(self, sequence: Sequence) -> bool:
        """False if the sequence itself had to go. The KV cache holds a lone one of any length."""
        while not self.pool.grow(sequence, sequence.computed + 1):
            self._preempt(newest := self.running[-1])
            if newest is sequence:
                return False
        return True

    def _add_prompts(
        self,
        batch: Batch,
        sequences: list[Sequence],
        prefilling: list[Sequence],
        size: int,
        chunks: int,
    ) -> tuple[int, int]:
        """Fill up a batch of `size` tokens. Returns its new size, and its query-key pairs."""
        streaming, start, pairs = any(s.streamed for s in sequences), size, 0
        rows, queue = self._limits.max_rows - size, iter(prefilling)
        for _ in range(MAX_CHUNKS - chunks):
            if rows < 1 or size >= self._most_tokens(start, 0, streaming):
                break
            if not (sequence := next(queue, None) or self._admit()):
                break
            done, known = sequence.computed, len(sequence.tokens)
            count = min(known - done, self._most_tokens(start, done, streaming) - size)
            if count < 1:
                break
            if sequence.logits is None:
                samples = int(done + count == known)
            else:
                samples = count = min(count, rows)
                batch.wants_logits = True
            self._add(batch, sequence, sequence.tokens[done : done + count], samples)
            sequences.append(sequence)
            size, rows, pairs = size + count, rows - max(samples, 1), pairs + count * done
            if count > 1:  # later spans of this batch may then share its blocks
                self.pool.cache(sequence, sequence.computed)
            if sequence.computed < known:
                break
        return size, pairs

    def _most_tokens(self, decoding: int, context: int, streaming: bool) -> int:
        """The largest bucket within the gap budget, for a chunk behind `context` positions."""
        buckets, seconds = self._limits.buckets, self._executor.seconds
        if not streaming:
            return buckets[-1]
        plain = seconds(decoding)
        allowed = plain + (plain if self._gap_budget is None else self._gap_budget)
        least = bucket_for(min(decoding + FEWEST_PROMPT_TOKENS, buckets[-1]), buckets)
        larger = (size for size in reversed(buckets) if size > least)
        return next((n for n in larger if seconds(n, (n - decoding) * context) <= allowed), least)

    def _admit(self) -> Sequence | None:
        """The first in line, if there is a slot, and a spare block for each that runs."""
        waiting = self.waiting
        while waiting and (waiting[0].finished or waiting[0].cancelled):
            waiting.popleft()
        if not (waiting and self._slots) or (sequence := waiting[0]).pending:
            return None
        sequence.long = len(sequence.tokens) > self._limits.stable_length
        if not self.pool.admit(sequence, spare=len(self.running)):
            return None
        self.running.append(waiting.popleft())
        sequence.slot, sequence.adjusted, sequence.drafted = self._slots.pop(), False, 0
        if not sequence.samples:
            sequence.cached_tokens = sequence.computed
        return sequence

    def _add(self, batch: Batch, sequence: Sequence, tokens: list[int], samples: int) -> None:
        s = sequence
        batch.spans.append(
            Span(tokens, s.computed, s.block_table, samples, s.slot, s.sampler, s.long)
        )
        s.computed += len(tokens)
        if samples and s.logits is None:
            s.pending += 1
            if s.sampler.adjusts and not s.adjusted:
                batch.adjustments[s.slot], s.adjusted = s.adjustments(), True

    def _accept(self, sequence: Sequence, span: Span, later: list[Sample], now: float) -> None:
        """The sample after a draft counts only if that draft is what was sampled for its place."""
        assert self._speculation
        accepted = 0
        for draft, sample in zip(span.tokens[1:], later, strict=True):
            if sequence.finished or draft != sequence.tokens[-1]:
                break
            sequence.append(sample, now)
            accepted += 1
        sequence.computed, sequence.adjusted = len(sequence.tokens) - 1, False
        self._speculation.settle(sequence, len(later), accepted)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._slots.append(sequence.slot)
        self.pool.release(sequence, spoiled=sequence.tokens[-1] == NOT_FINITE)
