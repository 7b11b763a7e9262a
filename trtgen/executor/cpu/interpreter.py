"""Interpreting one step's ops on the CPU. The slots' CUDA kernels must agree with this."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trtgen.executor.cpu.memory import CpuMemory
from trtgen.executor.cpu.runner import CpuRunner
from trtgen.kernels.sampling.reference import sample
from trtgen.kernels.sampling.sampler import REJECTED, Masks, Sample
from trtgen.kernels.slots.reference import Slot, count_accepted, match_ngrams
from trtgen.kernels.span import BLOCK_SIZE, Span
from trtgen.step import ops
from trtgen.step.batch import Batch, StepOutput
from trtgen.step.model import DRAFTER, PROPOSAL, TOKEN_CACHE

if TYPE_CHECKING:
    from trtgen.executor.cpu.engine_runner import CpuEngineRunner


class StepInterpreter:
    def __init__(self, batch: Batch, runner: CpuRunner, slots: Mapping[int, Slot]) -> None:
        self._batch = batch
        self._runner = runner
        self._slots = slots
        self._spans = batch.spans
        self._proposal_spans: list[Span] = []  # The inputs of the drafter's current pass.
        self.masks: Masks = {}
        self.output = StepOutput([])

    def run(self, op: ops.Op) -> None:
        match op:
            case ops.Prepare():
                self._prepare()
            case ops.SampleTokens():
                self._sample()
            case ops.Accept():
                self._accept(op)
            case ops.PrepareProposal():
                self._prepare_proposal(op)
            case ops.SampleDrafts():
                self._sample_drafts(op)
            case ops.StoreTokens():
                self._store_tokens()
            case ops.MatchNgrams():
                self._match_ngrams(op)
            case ops.ModelOp(proposal=True):
                self._runner.run(op, self._proposal_spans)
            case _:
                self._runner.run(op, self._spans)

    def _prepare(self) -> None:
        self._spans = [
            self._slots[span.slot].resolve(span) if span.in_slot else span for span in self._spans
        ]
        self._runner.prepare(self._spans)
        for name, content in self._batch.image_inputs.items():
            words = np.frombuffer(content, np.int32)
            self._memory.arrays[name][: len(words)] = words

    def _sample(self) -> None:
        logits = self._runner.logits(sum(span.num_samples for span in self._spans))
        samples: list[Sample] = []
        for span in self._spans:
            samples += self._sample_span(span, logits, first_row=len(samples))
        self.output = StepOutput(samples, logits.copy() if self._batch.returns_logits else None)

    def _sample_span(self, span: Span, logits: NDArray[np.float32], first_row: int) -> list[Sample]:
        slot = self._slots[span.slot]
        end = span.start + len(span.tokens)
        samples = [
            sample(
                span.sampler.params,
                logits[first_row + index],
                position=end - span.num_samples + 1 + index,
                penalties=slot.penalties if span.sampler.has_penalties else None,
                drafts=span.tokens[1 : 1 + index] if self._batch.verifies else (),
                mask=self.masks.get(first_row + index),
                target=span.targets[index] if span.targets else None,
            )
            for index in range(span.num_samples)
        ]
        if span.num_samples == 1:
            slot.commit(samples[0].token, end, span.sampler.has_penalties)
        return samples

    def _accept(self, op: ops.Accept) -> None:
        drafter_tokens: list[int] = []
        last_rows: list[int] = []
        for span in self._spans:
            first = len(drafter_tokens)
            if self._batch.verifies and len(span.tokens) > 1:
                samples = self.output.samples[first : first + len(span.tokens)]
                following = [each.token for each in samples]
                last = self._accept_drafts(span, samples)
            else:
                sampled = self._slots[span.slot].tokens[0]
                following = [*span.tokens[1:], span.next_token if span.next_token >= 0 else sampled]
                last = len(span.tokens) - 1
            drafter_tokens += following if op.shift else span.tokens
            if span.proposes:
                last_rows.append(first + last)
        arrays = self._memory.arrays
        known_tokens = np.clip(drafter_tokens, 0, self._shared_vocabulary - 1)
        arrays[DRAFTER + "tokens"][: len(known_tokens)] = known_tokens
        arrays[PROPOSAL + "rows"][: len(last_rows)] = last_rows

    def _accept_drafts(self, span: Span, samples: list[Sample]) -> int:
        slot = self._slots[span.slot]
        drafts = span.tokens[1 : 1 + slot.num_drafts]
        num_accepted = count_accepted(drafts, [each.token for each in samples])
        for position, kept in enumerate(samples[: 1 + num_accepted], start=span.start + 1):
            slot.commit(kept.token, position, span.sampler.has_penalties)
        for rejected in samples[1 + num_accepted :]:
            rejected.token = REJECTED
        return num_accepted

    def _prepare_proposal(self, op: ops.PrepareProposal) -> None:
        self._proposal_spans = []
        for span, slot in self._proposing():
            token = min(slot.tokens[op.slot_index], self._shared_vocabulary - 1)
            tokens = [token] + [op.mask_token] * (op.tokens_per_sequence - 1)
            start = slot.length + op.slot_index - op.shift
            self._proposal_spans.append(replace(span, tokens=tokens, start=start))
        self._memory.write_inputs(self._proposal_spans, PROPOSAL)

    def _sample_drafts(self, op: ops.SampleDrafts) -> None:
        assert self._runner.drafter
        num_rows = op.num_sequences * op.rows_per_sequence
        logits = self._memory.rows_of("logits", num_rows, self._runner.drafter.vocabulary)
        logits = logits.reshape(op.num_sequences, op.rows_per_sequence, -1)
        for (span, slot), own_logits in zip(self._proposing(), logits, strict=True):
            known_drafts = slot.tokens[1 : op.first_index]
            for index, row in enumerate(own_logits, start=op.first_index):
                if index == 0:
                    continue
                draft = sample(
                    span.sampler.params,
                    row[: self._shared_vocabulary],
                    position=slot.length + index,
                    penalties=slot.penalties if span.sampler.has_penalties else None,
                    drafts=known_drafts,
                )
                slot.tokens[index] = max(draft.token, 0)
                slot.num_drafts = index

    def _store_tokens(self) -> None:
        for span in self._spans:
            positions = np.arange(span.start, span.start + len(span.tokens))
            blocks = np.take(span.block_table, positions // BLOCK_SIZE)
            self._memory.arrays[TOKEN_CACHE][blocks, positions % BLOCK_SIZE] = span.tokens

    def _match_ngrams(self, op: ops.MatchNgrams) -> None:
        for span, slot in self._proposing():
            cached = self._memory.arrays[TOKEN_CACHE][span.block_table].ravel()[: slot.length]
            drafts, found = match_ngrams(np.append(cached, slot.tokens[0]), op.num_drafts)
            slot.tokens[1 : 1 + op.num_drafts] = drafts
            slot.num_drafts = op.num_drafts if found else 0

    def _proposing(self) -> Iterator[tuple[Span, Slot]]:
        return ((span, self._slots[span.slot]) for span in self._spans if span.proposes)

    @property
    def _memory(self) -> CpuMemory:
        """Return the engine's memory. Only drafters and encoders need it, and exports have none."""
        return cast("CpuEngineRunner", self._runner).memory

    @property
    def _shared_vocabulary(self) -> int:
        assert self._runner.drafter
        return min(self._runner.vocabulary, self._runner.drafter.vocabulary)
