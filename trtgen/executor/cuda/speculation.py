"""Launching the kernels that accept and propose drafts, and packing their inputs."""

from collections.abc import Mapping

from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.programs import Module
from trtgen.executor.cuda.sampler import CudaSampler
from trtgen.executor.cuda.staging import WORD, StagingBuffer, StepInputs
from trtgen.executor.limits import Limits
from trtgen.kernels.sampling.source import THREADS
from trtgen.kernels.slots.source import PROPOSAL_RECORD, PUBLISHED_DRAFTS, SPAN_RECORD
from trtgen.step import ops
from trtgen.step.batch import Batch
from trtgen.step.model import DRAFTER, PROPOSAL, TOKEN_CACHE

SPAN_THREADS = 128


def speculation_input_sizes(limits: Limits) -> dict[str, int]:
    return {
        "spans": limits.max_rows * SPAN_RECORD.size // WORD,
        "proposals": limits.max_rows * PROPOSAL_RECORD.size // WORD,
    }


def speculation_inputs(batch: Batch) -> StepInputs:
    spans: list[bytes] = []
    proposals: list[bytes] = []
    first_token = block_table = 0
    for span in batch.spans:
        proposes = span.proposes and batch.num_drafts
        record = SPAN_RECORD.pack(
            len(span.tokens),
            first_token,
            span.slot,
            block_table,
            span.next_token,
            batch.verifies and len(span.tokens) > 1,
            len(proposals) if proposes else -1,
        )
        spans.append(record)
        if proposes:
            proposals.append(
                PROPOSAL_RECORD.pack(True, span.slot, block_table, span.sampler.packed)
            )
        first_token += len(span.tokens)
        block_table += len(span.block_table)
    return {"spans": b"".join(spans), "proposals": b"".join(proposals)}


class SpeculationKernels:
    def __init__(
        self,
        gpu: Gpu,
        module: Module,
        staging: StagingBuffer,
        sampler: CudaSampler,
        addresses: Mapping[str, int],
        num_slots: int,
    ) -> None:
        self._module = module
        self._slots = staging.slots
        self._sampler = sampler
        self._addresses = addresses
        self._published, self._published_bytes = gpu.pinned(num_slots * PUBLISHED_DRAFTS.size)

    def drafts(self, slot: int) -> list[int]:
        offset = slot * PUBLISHED_DRAFTS.size
        count, *tokens = PUBLISHED_DRAFTS.unpack_from(self._published_bytes, offset)
        return tokens[:count]

    def enqueue(self, op: ops.Op) -> None:
        match op:
            case ops.Accept():
                self._accept(op)
            case ops.PrepareProposal():
                self._prepare_proposal(op)
            case ops.SampleDrafts():
                self._sample_drafts(op)
            case ops.StoreTokens():
                self._store_tokens(op)
            case ops.MatchNgrams():
                self._match_ngrams(op)
            case _:
                raise TypeError(f"{op} is no op of speculative decoding.")

    def _accept(self, op: ops.Accept) -> None:
        self._module.launch(
            "accept",
            (op.max_spans,),
            SPAN_THREADS,
            *self._find("spans", "tokens", "positions"),
            self._sampler.rows,
            self._sampler.sampled,
            self._slots,
            self._sampler.penalties,
            self._sampler.ring,
            *self._find(DRAFTER + "tokens", PROPOSAL + "rows"),
            op.shift,
        )

    def _prepare_proposal(self, op: ops.PrepareProposal) -> None:
        self._module.launch(
            "prepare_proposal",
            (op.num_sequences,),
            op.tokens_per_sequence,
            *self._find("proposals", PROPOSAL + "tokens", PROPOSAL + "positions"),
            self._slots,
            op.slot_index,
            op.shift,
            op.mask_token,
        )

    def _sample_drafts(self, op: ops.SampleDrafts) -> None:
        self._sampler.launch_teams(
            self._module,
            "sample_drafts",
            op.num_sequences * op.rows_per_sequence,
            *self._find("proposals"),
            self._sampler.logits,
            self._sampler.scores,
            self._sampler.exchanges,
            self._sampler.penalties,
            self._slots,
            self._published,
            op.first_index,
            op.rows_per_sequence,
        )

    def _store_tokens(self, op: ops.StoreTokens) -> None:
        arguments = self._find("spans", "tokens", "positions", "block_tables", TOKEN_CACHE)
        self._module.launch("store_tokens", (op.max_spans,), SPAN_THREADS, *arguments)

    def _match_ngrams(self, op: ops.MatchNgrams) -> None:
        self._module.launch(
            "match_ngrams",
            (op.num_sequences,),
            THREADS,
            *self._find("proposals", "block_tables", TOKEN_CACHE),
            self._slots,
            self._published,
            op.num_drafts,
        )

    def _find(self, *names: str) -> list[int]:
        return [self._addresses[name] for name in names]
