"""What goes into a step, and what comes out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.sampling.sampler import Penalties, Sample
from trtgen.kernels.span import Span
from trtgen.models.encoders.crop import Crop


class Encode(NamedTuple):
    """Some of the vision encoder's layers for a crop. No other crop may run before its last."""

    crop: Crop
    layers: range
    feature_row: int | None  # With the last layer, the features go to the cache from this row on.


@dataclass(slots=True)
class Batch:
    """One step's work, within the executor's limits.

    A span may read blocks that an earlier prompt chunk fills in the same batch. Recurrent spans run
    side by side, so none may read or write a state that another writes.

    A span with one sample leaves that token and the sequence's new length in its slot, and counts
    the token for the slot's penalties. A span that verifies drafts does so for each token that it
    accepts. Any other span with several samples leaves its slot alone.
    """

    spans: list[Span] = field(default_factory=list)
    # The penalties and logit bias to store before the step runs, by slot.
    penalties: dict[int, Penalties] = field(default_factory=dict)
    returns_logits: bool = False
    # The returned logits may lie in the executor's own memory, which saves a copy. They are then
    # valid until the next step is submitted, and this step must be collected before that.
    borrows_logits: bool = False
    # Some span is masked, so the step's sampling waits for `Executor.sample`.
    masked: bool = False
    # The step scores prompts, and has more than `max_rows` samples. The samples past that number
    # all have targets. Such a step has no masks and returns no logits.
    scores_in_passes: bool = False
    # Some span has a LoRA adapter. A step without one runs the graphs of a plain model.
    has_adapters: bool = False

    # The step verifies drafts. Every span is then in its slot, has a sample for each token, and has
    # at most `1 + num_drafts` tokens. `(1 + num_drafts) * len(spans)` is at most `max_rows`.
    verifies: bool = False
    # The drafter adds this step's tokens to its own cache. Verifying and proposing both need that.
    updates_drafter: bool = False
    # The number of drafts for each span that `proposes`. It is 0 or one of the drafter's choices.
    # Such a span must sample its sequence's next token, and its block table must reach
    # `1 + num_drafts` positions past its end. `(1 + num_drafts)` times the number of these spans is
    # at most `max_rows`.
    num_drafts: int = 0

    encodes: Sequence[Encode] = ()  # This is the `encode` stage, which runs before all others.
    # These describe the step's tokens in int32 words, up to the last that needs them:
    #   feature_rows     1 + the token's row of the feature cache, or 0 for text
    #   mrope_positions  its three positions, if its span points at the RoPE table's spare rows
    #   last_keys        the last position of its crop, or 0 for text
    image_inputs: dict[str, bytes] = field(default_factory=dict)


class StepOutput(NamedTuple):
    # One sample for each that the spans asked for, in their order. In a span that verifies drafts,
    # the samples after the first wrong draft have the token REJECTED.
    samples: list[Sample]
    logits: NDArray[np.float32] | None = None  # A row for each sample, if the batch asked for them.
