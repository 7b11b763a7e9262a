"""What the core asks of a device."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from trtgen.executor.limits import Limits
from trtgen.kernels.layers import BlockBytes
from trtgen.kernels.sampling.sampler import Adjustments, Masks, Sample
from trtgen.kernels.span import Span

Wait = Literal["spin", "sleep"]


@dataclass(slots=True)
class Batch:
    """One step's work, within the executor's limits.

    A span may read blocks that an earlier span of several tokens fills in the same batch. A span
    with one sample leaves its token in its slot, and counts it for the slot's penalties. One with
    more does neither.

    Recurrent spans run side by side: none reads or writes a state that another writes. A single
    token may have the same recent block as the position before it, across a block boundary too.

    `submit` fills each array in `logits` with a row for each sample, from the one that its key
    numbers. These arrays are contiguous.

    A wide batch has no masks and no `logits`, and its samples past `max_rows` all have targets.
    """

    spans: list[Span] = field(default_factory=list)
    adjustments: dict[int, Adjustments] = field(default_factory=dict)  # to set first, by slot
    logits: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    masked: bool = False  # some span is, so the step's samples wait for `Executor.sample`
    wide: bool = False  # it takes some of the executor's `spare_rows`


class Executor(Protocol):
    """A model and its KV cache on a device. Batches run in the order of their submission."""

    device: str
    vocabulary: int
    limits: Limits
    depth: int  # how many batches may be submitted and not yet collected

    def submit(self, batch: Batch) -> None:
        """Queue a step. The batch is not read again after this."""

    def sample(self, masks: Masks) -> None:
        """Queue the sampler of a masked batch, once the steps before it have been collected.

        Until then, that step may not be waited for, and no other may be submitted.
        """

    def collect(self) -> list[Sample]:
        """Wait for the oldest step. Its samples are in the order of the spans."""

    def ready(self) -> bool:
        """Whether `collect` would return at once."""

    def wait(self) -> None:
        """Until then. It changes nothing, and another thread may submit meanwhile."""

    def seconds(self, tokens: int, pairs: int = 0) -> float:
        """About what a step takes, whose prompt chunks have `pairs` of a query and a key."""

    def spare_rows(self) -> int:
        """How many samples beyond `max_rows` the next batch may have."""

    def scoring_seconds(self, rows: int, logprobs: int) -> float:
        """About what scoring adds to a step with so many samples, each with that option."""

    def reset(self) -> None:
        """After an exception in any method: wait for all steps, and forget them."""

    def close(self) -> None:
        """Free the device's memory."""


class Model(Protocol):
    """What either executor knows of the model that it runs: an engine's decoder, or an export."""

    vocabulary: int
    limits: Limits  # those that were asked for, until the KV cache has its size
    block_bytes: BlockBytes

    def check(self, executor: Executor) -> None:
        """Refuse to go on if the logits are wrong."""
