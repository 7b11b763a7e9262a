"""The shapes of step that a GPU can run. Each is padded to buckets, and captured at load."""

from collections.abc import Iterator

from trtgen.executor.limits import Limits, bucket_for
from trtgen.executor.protocol import DrafterInfo
from trtgen.step.batch import Batch
from trtgen.step.shape import PassShape, ProposalShape, StepShape, shape_of


class PaddedShapes:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._prompt_buckets = limits.buckets[1:]

    def of(self, batch: Batch) -> StepShape:
        return shape_of(batch, self._pad_tokens, self.pad_rows)

    def pad_rows(self, count: int) -> int:
        """Round a number of rows of logits up to a bucket.

        A step that scores prompts may have more rows. It then samples in several passes.
        """
        return bucket_for(min(count, self._limits.max_rows), self._limits.row_buckets)

    def mixed(self, num_tokens: int) -> PassShape:
        padded = self._pad_tokens(num_tokens)
        return PassShape("mixed", padded, max_spans=self.pad_rows(padded))

    def to_capture(self, drafter: DrafterInfo | None) -> Iterator[StepShape]:
        """Yield shapes that together have every stage of every step."""
        updates_drafter = drafter is not None
        for num_rows in self._limits.row_buckets:
            yield StepShape(PassShape("decode", num_rows, num_rows), num_rows, updates_drafter)
        for num_tokens in self._prompt_buckets:
            for num_rows in self._limits.row_buckets:
                yield StepShape(self.mixed(num_tokens), num_rows, updates_drafter)
        proposals = self.proposals(drafter) if drafter else {}
        for proposal in proposals:
            forward = PassShape.of_blocks(proposal.num_block_tokens, proposal.num_drafts)
            yield StepShape(forward, proposal.num_block_tokens, True, proposal)
            if drafter and drafter.looks_up:
                num_rows = proposal.num_sequences
                yield StepShape(PassShape("decode", num_rows, num_rows), num_rows, True, proposal)

    def proposals(self, drafter: DrafterInfo) -> dict[ProposalShape, int]:
        """Return each shape of a proposal, with the most sequences that get that shape."""
        shapes = {}
        for num_drafts in drafter.choices:
            most = min(self._limits.max_batch, self._limits.max_rows // (1 + num_drafts))
            for count in range(1, most + 1):
                shapes[ProposalShape.padded(count, num_drafts, self.pad_rows)] = count
        return shapes

    def _pad_tokens(self, count: int) -> int:
        return bucket_for(count, self._prompt_buckets)
