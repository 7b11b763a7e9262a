"""The sizes of a step. On a GPU they are padded to buckets, and each shape has its CUDA graphs."""

from collections.abc import Callable
from typing import NamedTuple

from trtgen.kernels.compile import power_of_two
from trtgen.kernels.span import StepMode
from trtgen.step.batch import Batch

Padding = Callable[[int], int]  # It rounds a count up to the size that will run.


class PassShape(NamedTuple):
    """The size of one forward pass through a model's layers."""

    mode: StepMode
    num_tokens: int
    max_spans: int
    # In the mode "verify", this is the most tokens in a span, as a power of two.
    span_tokens: int = 1
    # The pass proposes drafts. Its inputs are then the proposing sequences, not the step's spans.
    proposal: bool = False
    has_adapters: bool = False  # The target applies each span's LoRA adapter. A drafter never does.

    @classmethod
    def of_blocks(cls, num_tokens: int, num_drafts: int, proposal: bool = False) -> "PassShape":
        """Describe a pass in which each sequence has its last token and this many drafts."""
        return cls(
            mode="verify",
            num_tokens=num_tokens,
            max_spans=num_tokens // (1 + num_drafts),
            span_tokens=power_of_two(1 + num_drafts),
            proposal=proposal,
        )


class ProposalShape(NamedTuple):
    num_drafts: int
    num_sequences: int
    num_block_tokens: int  # This holds `1 + num_drafts` tokens for each sequence that proposes.

    @classmethod
    def padded(cls, num_sequences: int, num_drafts: int, pad: Padding) -> "ProposalShape":
        return cls(num_drafts, pad(num_sequences), pad(num_sequences * (1 + num_drafts)))


class StepShape(NamedTuple):
    forward: PassShape
    num_rows: int  # The number of rows of logits.
    updates_drafter: bool = False
    proposal: ProposalShape | None = None

    def with_adapters(self) -> "StepShape":
        return self._replace(forward=self.forward._replace(has_adapters=True))


def shape_of(batch: Batch, pad_tokens: Padding = int, pad_rows: Padding = int) -> StepShape:
    """Find the shape that runs a batch. By default nothing is padded."""
    spans = batch.spans
    num_tokens = num_rows = 0
    for span in spans:
        num_tokens += len(span.tokens)
        num_rows += span.num_samples

    if batch.verifies:
        num_rows = pad_rows(len(spans) * (1 + batch.num_drafts))
        forward = PassShape.of_blocks(num_rows, batch.num_drafts)
    elif num_tokens == num_rows == len(spans) and not batch.image_inputs:
        num_rows = pad_rows(num_rows)
        forward = PassShape("decode", num_rows, max_spans=num_rows)
    else:
        num_rows = pad_rows(num_rows)
        num_tokens = pad_tokens(num_tokens)
        forward = PassShape("mixed", num_tokens, max_spans=pad_rows(num_tokens))

    proposal = None
    if batch.num_drafts and (num_proposing := sum(span.proposes for span in spans)):
        proposal = ProposalShape.padded(num_proposing, batch.num_drafts, pad_rows)
    shape = StepShape(forward, num_rows, batch.updates_drafter, proposal)
    return shape.with_adapters() if batch.has_adapters else shape
