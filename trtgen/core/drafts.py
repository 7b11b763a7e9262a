"""Scheduling speculative decoding: which spans of a step verify drafts, and which propose them.

The device accepts drafts and keeps each sequence's length, so the host queues these steps ahead as
it does plain ones. It reserves blocks for the case that every draft in flight is accepted.
"""

from trtgen.core.kv_cache.manager import KVCacheManager
from trtgen.core.sequence import Sequence
from trtgen.core.speculation import SpeculationPolicy
from trtgen.core.step import Step
from trtgen.executor.protocol import DrafterInfo, Executor

STEPS_NEAR_THE_END = 2  # The most steps in flight for a sequence that they will likely finish.


class DraftScheduler:
    """Adds draft tokens to the steps that the scheduler has filled.

    Drafts only use blocks that the running sequences can spare, so they preempt nobody.
    """

    def __init__(self, executor: Executor, drafter: DrafterInfo, cache: KVCacheManager) -> None:
        self.policy = SpeculationPolicy(executor, drafter)
        self._executor = executor
        self._looks_up = drafter.looks_up
        self._cache = cache
        # These describe the latest step.
        self._proposed_for: set[Sequence] = set()
        self._num_proposed = 0
        self._had_chunks = False

    def can_run_ahead(self, sequence: Sequence, num_running: int) -> bool:
        """Whether a sequence with drafts in flight can take a step. Otherwise it waits for them."""
        stats = sequence.stats
        acceptance = (stats.num_accepted_tokens + 1) / (stats.num_draft_tokens + 1)
        likely_end = sequence.num_computed + acceptance * sequence.num_unverified + 1
        if likely_end >= sequence.max_length and sequence.num_pending >= STEPS_NEAR_THE_END:
            return False
        end = sequence.num_computed + sequence.num_unverified + 1
        if end > self._position_limit(sequence):
            return False
        return self._cache.grow(sequence, end, num_spare=num_running - 1)

    def add_drafts(self, step: Step, num_running: int) -> None:
        """Turn a step of plain spans into one that verifies and proposes, as far as that pays."""
        batch = step.batch
        has_chunks = len(step.sequences) > step.num_decoding
        if has_chunks:
            num_drafts = self._num_drafts_beside_chunks(step)
        else:
            num_drafts = self._verify(step, num_spare=num_running - 1)
        self._had_chunks = has_chunks
        self._num_proposed = num_drafts
        self._proposed_for = set()
        if num_drafts:
            self._propose(step, num_drafts, num_spare=num_running - 1)

        if batch.verifies or self._proposed_for:
            batch.num_drafts = num_drafts
        batch.updates_drafter = has_chunks or num_drafts > 0 or self.policy.keeps_drafter_updated()
        if batch.updates_drafter and not has_chunks:
            num_verified = num_drafts if batch.verifies else 0
            step.seconds = self._executor.speculative_seconds(step.num_decoding, num_verified)

    def _num_drafts_beside_chunks(self, step: Step) -> int:
        """Return the number of drafts to propose in a step with prompt chunks."""
        num_sampling = sum(not sequence.is_prefilling for sequence in step.sequences)
        if not num_sampling:
            return 0
        if self._looks_up:
            return self.policy.max_drafts(num_sampling)
        # If the next step has chunks too, it will drop the drafts.
        if num_sampling < len(step.sequences) or (self._had_chunks and step.num_decoding):
            return 0
        return self.policy.choose(num_sampling, after_prompt=True)

    def _verify(self, step: Step, num_spare: int) -> int:
        """Lengthen the spans of the sequences that have drafts. Return the step's `num_drafts`."""
        num_sequences = step.num_decoding
        candidates = self._proposed_for
        if self._looks_up:
            # These lookups are a few steps old. A text that repeated then likely still does.
            candidates = {s for s in candidates if self._executor.drafts(s.slot)}
            share = min(len(candidates) / num_sequences, 1)
            num_drafts = self.policy.choose(num_sequences, share_with_drafts=share)
            if not num_drafts:
                return self.policy.max_drafts(num_sequences)
        else:
            num_drafts = self.policy.choose(num_sequences)
        max_drafts = min(num_drafts, self._num_proposed)
        if not max_drafts:
            return num_drafts

        for sequence, span in zip(step.sequences, step.batch.spans, strict=True):
            if sequence in candidates:
                count = self._reserve_drafts(sequence, max_drafts, num_spare)
                span.num_samples += count
                sequence.num_unverified += count
                step.batch.verifies |= count > 0
                step.mask_if_needed(sequence, span, span.start + span.num_samples)
        if step.batch.verifies:
            for sequence, span in zip(step.sequences, step.batch.spans, strict=True):
                span.tokens = sequence.in_slot * span.num_samples
        return num_drafts

    def _reserve_drafts(self, sequence: Sequence, max_drafts: int, num_spare: int) -> int:
        """Reserve cache space for drafts after the span's first token. Return how many fit."""
        start = sequence.num_computed + sequence.num_unverified
        num_tokens_left = sequence.max_length - sequence.num_computed - 1
        end = min(start + min(max_drafts, num_tokens_left), self._position_limit(sequence))
        if end > sequence.blocks.num_allocated:
            self._cache.grow(sequence, end, num_spare)
        return min(end, sequence.blocks.num_allocated) - start

    def _propose(self, step: Step, num_drafts: int, num_spare: int) -> None:
        for sequence, span in zip(step.sequences, step.batch.spans, strict=True):
            num_tokens_left = sequence.max_length - sequence.num_computed - 1
            if sequence.is_prefilling or num_tokens_left < 2:  # A draft could save no step.
                continue
            end = sequence.num_computed + sequence.num_unverified + 1 + num_drafts
            within_limit = end <= self._position_limit(sequence)
            if within_limit and self._cache.extend_table(sequence, end, num_spare):
                span.proposes = True
                self._proposed_for.add(sequence)

    def _position_limit(self, sequence: Sequence) -> int:
        """Return the first position that no span or lookahead of the sequence may touch."""
        limits = self._executor.limits
        if sequence.blocks.long_rope:
            return limits.max_context
        return int(min(limits.max_context, limits.longrope_threshold))
