"""Continuous batching: choosing the next step's tokens, and giving sequences their samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from time import perf_counter

from msgspec.structs import replace

from trtgen.core.adapter_slots import AdapterSlots
from trtgen.core.chunked_prefill import PrefillBudget
from trtgen.core.drafts import DraftScheduler
from trtgen.core.images import ImageScheduler
from trtgen.core.kv_cache.hybrid import kv_cache_manager
from trtgen.core.sequence import Sequence
from trtgen.core.step import Step
from trtgen.core.waiting import WaitingQueue
from trtgen.executor.protocol import Executor
from trtgen.kernels.sampling.sampler import REJECTED, Sample
from trtgen.kernels.span import BLOCK_SIZE
from trtgen.step.batch import StepOutput


@dataclass(slots=True)
class Totals:
    """Counters that outlast a restart of the scheduler."""

    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


class Scheduler:
    """Builds each step's batch from the running and the waiting sequences.

    A step takes a token of each decoding sequence, and then prompt chunks, oldest first.

    `schedule` may run many steps ahead of `update`. When blocks run out, the newest sequence is
    preempted: it frees its blocks, waits, and is later computed again.
    """

    def __init__(
        self, executor: Executor, gap_budget: float | None, prefix_caching: bool, totals: Totals
    ) -> None:
        self._executor = executor
        self._limits = executor.limits
        self._gap_budget = gap_budget
        self._totals = totals
        self.cache = kv_cache_manager(executor.limits, prefix_caching, executor.drafter)
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # The oldest comes first.
        self._free_slots = list(reversed(range(executor.limits.max_batch)))
        self._images = ImageScheduler(executor)
        self._drafts = None
        if executor.drafter:
            self._drafts = DraftScheduler(executor, executor.drafter, self.cache)
        self.adapters = AdapterSlots(executor.adapters) if executor.adapters else None

    def schedule(self) -> Step | None:
        """Return the next step, or None if no sequence can take one now."""
        for sequence in [sequence for sequence in self.running if sequence.finished]:
            self._release(sequence)
        self.cache.free_passed_blocks(self.running)
        decoding, prefilling = self._partition_running()
        step = Step()
        step.add_decoding(decoding)
        if prefilling or (self._free_slots and self.waiting):
            self._add_prompts(step, prefilling)
        if not step.sequences:
            return None
        step.seconds += self._executor.seconds(step.num_tokens, step.num_pairs)
        if self._drafts:
            self._drafts.add_drafts(step, num_running=len(self.running))
        if self._images.encodes:
            self._images.add_encodes(step)
        if self.adapters:
            self.adapters.assign(step)
        return step

    def update(self, step: Step, output: StepOutput) -> list[Sequence]:
        """Hand out the results of the oldest step. Return its sequences that have finished."""
        samples = output.samples
        for row, error in step.failures:
            if samples[row].token != REJECTED:
                samples[row] = Sample(error, samples[row].device_time)
        now = perf_counter()
        if step.batch.verifies:
            self._update_verified(step, samples, now)
        else:
            self._add_samples(step.sequences[: step.num_decoding], samples, now)
            if len(step.sequences) > step.num_decoding:
                self._update_chunks(step, output, now)
        return [sequence for sequence in step.sequences if sequence.finished]

    def _add_samples(self, sequences: list[Sequence], samples: list[Sample], now: float) -> None:
        """Give each sequence one sample. Much of the host's time for a token is spent here."""
        for sequence, sample in zip(sequences, samples, strict=False):
            if sequence.finished:  # Steps may have run ahead of a stop.
                continue
            sequence.num_pending -= 1
            sequence.add_sample(sample, now)
            if len(sequence.tokens) > (sequence.blocks.num_cached_blocks + 1) * BLOCK_SIZE:
                self._cache_generated(sequence)

    def _update_chunks(self, step: Step, output: StepOutput, now: float) -> None:
        first_chunk = step.num_decoding
        end = first_chunk  # Each decoding span before the chunks has one row of samples.
        chunks = zip(step.sequences[first_chunk:], step.batch.spans[first_chunk:], strict=True)
        for sequence, span in chunks:
            rows = slice(end, end + span.num_samples)
            end = rows.stop
            if sequence.finished or not span.num_samples:
                continue
            if span.targets:
                sequence.add_scores(span.start, output.samples[rows], None, now)
            elif sequence.request.returns_logits:
                assert output.logits is not None
                sequence.add_scores(span.start, output.samples[rows], output.logits[rows], now)
            else:
                self._add_samples([sequence], output.samples[rows], now)

    def _update_verified(self, step: Step, samples: list[Sample], now: float) -> None:
        end = 0
        for sequence, span in zip(step.sequences, step.batch.spans, strict=True):
            span_samples = samples[end : end + span.num_samples]
            end += span.num_samples
            if len(span_samples) == 1:
                self._add_samples([sequence], span_samples, now)
            elif not sequence.finished:
                self._accept_drafts(sequence, span_samples, now)

    def _cache_generated(self, sequence: Sequence) -> None:
        """Cache the blocks that are full by now. The latest token may never be computed."""
        self.cache.cache_full_blocks(sequence, min(sequence.num_computed, len(sequence.tokens) - 1))

    def _partition_running(self) -> tuple[list[Sequence], list[Sequence]]:
        """Return the sequences that decode, each with room for a token, and those that prefill."""
        decoding = []
        prefilling = []
        stale = []
        longrope_threshold = self._limits.longrope_threshold
        for sequence in self.running:  # `_make_room` only removes sequences from the end.
            end = sequence.num_computed + 1
            if sequence.is_prefilling:
                if end <= sequence.prefill_end:
                    prefilling.append(sequence)
            elif end >= sequence.max_length:  # Its last token is on the way.
                continue
            elif sequence.num_unverified:
                assert self._drafts
                if self._drafts.can_run_ahead(sequence, num_running=len(self.running)):
                    decoding.append(sequence)
            elif end > longrope_threshold and not sequence.blocks.long_rope:
                stale.append(sequence)
            elif end <= sequence.blocks.num_allocated or self._make_room(sequence):
                decoding.append(sequence)
        for sequence in stale:  # It crossed the LongRoPE threshold, so its cached keys are stale.
            self._preempt(sequence)
        return decoding, prefilling

    def _make_room(self, sequence: Sequence, end: int | None = None) -> bool:
        """Preempt the newest sequences until one more token fits, or all tokens up to `end`.

        Return False if this sequence was itself preempted. The KV cache holds a lone sequence of
        any length, so the oldest is never preempted.
        """
        while not self.cache.grow(sequence, end or sequence.num_computed + 1):
            newest = self.running[-1]
            self._preempt(newest)
            if newest is sequence:
                return False
        return True

    def _add_prompts(self, step: Step, prefilling: list[Sequence]) -> None:
        """Fill the step with chunks: of the prompts that have begun, and then of new ones."""
        self.waiting.take_arrivals()
        if self.adapters:
            self.adapters.may_block = all(each.is_prefilling for each in self.running)
        budget = PrefillBudget(self._executor, step, self._gap_budget, self.waiting.num_streamed)
        sequences = self._in_prefill_order(prefilling)
        while budget.has_room() and (sequence := next(sequences, None)):
            start = sequence.num_computed
            num_scores = sequence.request.num_scores
            scored = max(start, sequence.num_scored) < num_scores
            goal = num_scores if scored else len(sequence.tokens)
            split = self._split_point(sequence)
            if split and start < split:
                goal = split
            end = min(goal, start + budget.max_chunk(sequence, scored))
            if sequence.request.crops and end > start:
                end = self._images.prepare_chunk(step, budget, sequence, end, scored)
            if end <= start:
                return
            end = self.cache.reserve(sequence, end)
            unsplit = self._images.unsplit_crop(sequence, end)
            if unsplit:
                end = max(start, unsplit.start)
            if end == start:
                # Without a decoding sequence, no blocks would ever be freed for the next call.
                if not step.sequences and all(other.is_prefilling for other in self.running):
                    self._make_room(sequence, unsplit.end if unsplit else None)
                return
            step.add_chunk(sequence, end, scored)
            if sequence.request.crops:
                self._images.describe_chunk(step, sequence)
            budget.charge()
            if end - start > 1:  # Later chunks of this step may then share these blocks.
                self.cache.cache_full_blocks(sequence, end)
            if end < goal:
                return

    def _split_point(self, sequence: Sequence) -> int | None:
        """Return where a seeded prompt's last chunk must begin, or None for any other sequence.

        Rounding depends on how a prompt is cut into chunks. A seeded prompt is always cut where
        its longest cached prefix would end, so it gives the same logits with and without a hit.
        """
        request = sequence.request
        if not request.repeatable or len(sequence.tokens) > len(request.prompt):
            return None
        if request.num_scores or not self.cache.prefix_caching:
            return None
        split = self.cache.max_prefix_blocks(sequence) * BLOCK_SIZE
        return None if self._images.unsplit_crop(sequence, split) else split

    def _in_prefill_order(self, prefilling: list[Sequence]) -> Iterator[Sequence]:
        """Yield the sequences that may get a chunk, admitting new ones as they are asked for.

        The last chunks of seeded prompts that came together wait until all their prefixes are
        computed. A seeded list then runs in the same batches with and without cache hits.
        """
        last_chunks: list[Sequence] = []
        has_prefix_chunks = False
        for sequence in chain(prefilling, iter(self._admit, None)):
            split = self._split_point(sequence)
            if split is None or sequence.request.streamed:
                yield from last_chunks
                last_chunks.clear()
                yield sequence
            elif sequence.num_computed < split:
                has_prefix_chunks = True
                yield sequence
            else:
                last_chunks.append(sequence)
        if not has_prefix_chunks:
            yield from last_chunks

    def _admit(self) -> Sequence | None:
        """Start the next waiting sequence, if it can have a slot, its adapter and its blocks."""
        sequence = self.waiting.peek() if self._free_slots else None
        if not sequence or sequence.num_pending:  # A preempted sequence waits for its samples.
            return None
        if self.adapters and not self.adapters.make_resident(sequence):
            return None
        if not self.cache.admit(sequence, num_running=len(self.running)):
            return None
        if self.adapters:
            self.adapters.acquire(sequence)
        self.waiting.admit(sequence)
        self.running.append(sequence)
        sequence.start(self._free_slots.pop())
        return sequence

    def _accept_drafts(self, sequence: Sequence, samples: list[Sample], now: float) -> None:
        """Take the results of a span that verified drafts, which tighten the sequence's bounds."""
        assert self._drafts
        num_drafts = len(samples) - 1
        samples = [sample for sample in samples if sample.token != REJECTED]
        num_accepted = len(samples) - 1
        sequence.num_pending -= 1
        sequence.num_unverified -= num_drafts
        if sequence.blocks.table:  # It has not been preempted meanwhile.
            sequence.num_computed += num_accepted
        self._drafts.policy.observe(num_drafts, num_accepted)
        self._totals.num_draft_tokens += num_drafts
        self._totals.num_accepted_tokens += num_accepted
        sequence.stats = replace(
            sequence.stats,
            num_draft_tokens=sequence.stats.num_draft_tokens + num_drafts,
            num_accepted_tokens=sequence.stats.num_accepted_tokens + num_accepted,
        )
        sequence.add_samples(samples, now)
        self._cache_generated(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.add_preempted(sequence)
        self._totals.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.waiting.release(sequence)
        self._free_slots.append(sequence.slot)
        if self.adapters:
            self.adapters.release(sequence)
        self.cache.release(sequence, invalid=sequence.ending == "not_finite")
        if sequence.guide and sequence.finished:  # The grammar's matcher is large.
            sequence.guide.forget()
