"""Continuous batching: which tokens go into the next step, and who gets its samples."""

import time
from collections import deque
from functools import partial

from trtgen.core.kv_cache.hybrid import kv_cache_for
from trtgen.core.sequence import Sequence
from trtgen.core.speculation import Speculation
from trtgen.core.step import Step
from trtgen.executor.limits import bucket_for
from trtgen.executor.protocol import Executor
from trtgen.kernels.sampling.sampler import NOT_FINITE, Sample
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, Span
from trtgen.step.batch import StepOutput

FEWEST_PROMPT_TOKENS = 96  # each step has room for these, whatever the gap budget
CROWD = 16  # the default gap budget is a plain step for each so many streams that wait to begin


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
        self.cache = kv_cache_for(self._limits, prefix_caching)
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
        has_prompts = bool(prefilling or (self.waiting and self._slots))
        drafts: dict[Sequence, list[int]] = {}
        if self._speculation:
            counts = self._speculation.wanted(decoding, has_prompts, self._in_flight > 0)
            if counts and self._in_flight:
                return None  # drafts follow on the latest token, which the host must know
            counts = {s: n for s, n in counts.items() if self.cache.grow(s, s.computed + 1 + n)}
            drafts = self._speculation.drafts(decoding, counts)
            self._verifying = bool(drafts)

        step = Step()
        step.add_decoding([s for s in decoding if s not in drafts] if drafts else decoding)
        for sequence, tokens in drafts.items():
            step.add(sequence, [sequence.tokens[-1], *tokens], 1 + len(tokens))
        if has_prompts:
            self._add_prompts(step, prefilling, MAX_CHUNKS - len(drafts))
        if not step.sequences:
            return None
        self._in_flight += 1
        step.seconds += self._executor.seconds(step.tokens, step.pairs)
        return step

    def update(self, step: Step, output: StepOutput) -> None:
        """Hand out the samples of the oldest step."""
        samples = output.samples
        self._in_flight, self._verifying = self._in_flight - 1, False
        for row, failure in step.failures:
            samples[row] = Sample(failure, samples[row].device_time)
        now, row = time.perf_counter(), 0
        for sequence, span in zip(step.sequences, step.batch.spans, strict=True):
            if not (count := span.num_samples):
                continue
            first, row = row, row + count
            if span.targets:
                if not sequence.finished:  # after a preemption, it may have some of these
                    known = len(sequence.scores) - span.start
                    sequence.add_scores(samples[first + known : row], now)
                continue
            sequence.pending -= 1
            if sequence.finished:  # this step ran ahead of a stop
                continue
            if sequence.logits is not None:
                assert output.logits is not None
                sequence.logits[span.start : span.start + count] = output.logits[first:row]
                sequence.note_logits(span.start, samples[first:row], now)
                continue
            sequence.append(samples[first], now)
            if count > 1:
                self._accept(sequence, span, samples[first + 1 : row], now)
            if len(sequence.tokens) > (sequence.offered + 1) * BLOCK_SIZE:
                self.cache.offer(sequence, min(sequence.computed, len(sequence.tokens) - 1))

    def _sort_running(self) -> tuple[list[Sequence], list[Sequence]]:
        """Those that can decode, each with a block for its token, and those with a prompt to go."""
        for sequence in [s for s in self.running if s.finished or s.cancelled]:
            self._release(sequence)
        self.cache.slide(self.running)
        decoding, prefilling, longrope_threshold = [], [], self._limits.longrope_threshold
        for sequence in self.running.copy():
            computed, known = sequence.computed, len(sequence.tokens)
            if not sequence.block_table:  # an older one has just preempted it
                continue
            if computed < known - 1 or sequence.logits is not None:
                if computed < known:
                    prefilling.append(sequence)
            elif len(sequence.samples) + sequence.pending >= sequence.limit:
                continue  # its last token is on the way
            elif computed >= longrope_threshold and not sequence.long_rope:
                self._preempt(sequence)  # all its positions turn by other angles from now on
            elif computed < sequence.room or self._make_room(sequence):
                decoding.append(sequence)
        return decoding, prefilling

    def _make_room(self, sequence: Sequence) -> bool:
        """False if the sequence itself had to go. The KV cache holds a lone one of any length."""
        while not self.cache.grow(sequence, sequence.computed + 1):
            self._preempt(newest := self.running[-1])
            if newest is sequence:
                return False
        return True

    def _add_prompts(self, step: Step, prefilling: list[Sequence], chunks: int) -> None:
        """Fill the step with up to so many chunks: of prompts that have begun, then of new ones."""
        most_tokens = partial(
            self._most_tokens, step.tokens, any(s.streamed for s in step.sequences)
        )
        batch, begun = step.batch, iter(prefilling)
        rows, spare = self._limits.max_rows - step.tokens, 0  # only scoring may take spare ones
        logprobs: int | None = None  # the largest `prompt_logprobs` of the chunks that are scored
        for _ in range(chunks):
            if rows + spare < 1 or step.tokens >= most_tokens(0, logprobs):
                return
            if not (sequence := next(begun, None) or self._admit()):
                return
            start, scoring, spare = sequence.computed, sequence.unscored > 0, 0
            if scoring:
                logprobs = max(logprobs or 0, sequence.params.prompt_logprobs or 0)
                spare = 0 if batch.masked or batch.returns_logits else self._executor.spare_rows()
            left = len(sequence.tokens) - start - scoring  # its last token then runs as a decode
            count = min(left, most_tokens(start, logprobs) - step.tokens)
            all_rows = scoring or sequence.logits is not None
            count = min(count, rows + spare) if all_rows else count
            if count < 1 or rows + spare < 1:
                return
            if not (count := self.cache.reserve(sequence, start + count) - start):
                return
            samples = count if all_rows else int(count == left)
            step.pairs += count * start
            rows -= max(samples, 1)
            if scoring:
                step.add_scored(sequence, count)
                taken, batch.scores_in_passes = self._limits.max_rows - rows, rows < 0
                step.seconds = self._executor.scoring_seconds(taken, logprobs or 0)
            else:
                if sequence.logits is not None:
                    batch.returns_logits = True
                step.add(sequence, sequence.tokens[start : start + count], samples)
            if count > 1:  # later spans of this batch may then share its blocks
                self.cache.offer(sequence, sequence.computed)
            if count < left:
                return

    def _most_tokens(
        self, decoding: int, streaming: bool, context: int, logprobs: int | None
    ) -> int:
        """The largest bucket within the gap budget, for a chunk behind `context` positions.

        With `logprobs` the step scores, and each of its tokens is priced as a row of logits.
        """
        buckets, seconds = self._limits.buckets, self._executor.seconds
        if not streaming:
            return buckets[-1]
        plain = seconds(decoding)
        if (budget := self._gap_budget) is None:
            budget = plain * max(1, sum(s.streamed for s in self.waiting) / CROWD)
        allowed = plain + budget
        least = bucket_for(min(decoding + FEWEST_PROMPT_TOKENS, buckets[-1]), buckets)
        if logprobs is not None:  # a second pass of the head must fit the budget
            least = min(least, self._limits.max_rows)
        for size in reversed(buckets):
            if size == least:
                break
            scoring = 0 if logprobs is None else self._executor.scoring_seconds(size, logprobs)
            if seconds(size, (size - decoding) * context) + scoring <= allowed:
                break
        return size

    def _admit(self) -> Sequence | None:
        """The first in line, if there is a slot and the KV cache has room."""
        waiting = self.waiting
        while waiting and (waiting[0].finished or waiting[0].cancelled):
            waiting.popleft()
        if not (waiting and self._slots) or (sequence := waiting[0]).pending:
            return None  # one that was preempted waits for its samples
        if len(sequence.tokens) > self._limits.longrope_threshold and not sequence.long_rope:
            sequence.long_rope, sequence.hashes = True, []
        if not self.cache.admit(sequence, len(self.running)):
            return None
        self.running.append(waiting.popleft())
        sequence.begin(self._slots.pop())
        return sequence

    def _accept(self, sequence: Sequence, span: Span, later: list[Sample], now: float) -> None:
        """The sample after a draft counts only if that draft is what was sampled for its place."""
        assert self._speculation
        accepted = 0
        for draft, sample in zip(span.tokens[1:], later, strict=True):
            if sequence.finished or draft != sequence.tokens[-1]:
                break
            sequence.append(sample, now)
            accepted += 1
        sequence.computed = len(sequence.tokens) - 1
        sequence.needs_penalties = (
            sequence.sampler.has_penalties
        )  # the device counted none of these
        self._speculation.settle(sequence, len(later), accepted)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._slots.append(sequence.slot)
        self.cache.release(sequence, invalid=sequence.tokens[-1] == NOT_FINITE)
        if sequence.guide and sequence.finished:  # its matcher is large
            sequence.guide.forget()
