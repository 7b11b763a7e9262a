"""What the core asks of a device."""

from typing import NamedTuple, Protocol

from trtgen.executor.limits import Limits
from trtgen.kernels.layers import BlockBytes
from trtgen.kernels.sampling.sampler import Masks
from trtgen.step.batch import Batch, StepOutput


class DrafterInfo(NamedTuple):
    """What the scheduler must know about the source of draft tokens."""

    choices: tuple[int, ...]  # The numbers of drafts that a step can propose, in rising order.
    # The drafter's cache entry for a position depends on this many later tokens. A block's prefix
    # hash must cover those tokens too.
    hash_lookahead: int = 0
    # Proposing costs almost nothing, and may find nothing. So every step can propose, and
    # `Executor.drafts` shows whether verifying is worth a try.
    looks_up: bool = False


class Executor(Protocol):
    """A model and its KV cache on a device. Batches run in the order of their submission."""

    device: str
    vocabulary: int
    limits: Limits
    drafter: DrafterInfo | None
    depth: int  # how many batches may be submitted and not yet collected

    def submit(self, batch: Batch) -> None:
        """Queue a step. The batch is not read again after this."""

    def sample(self, masks: Masks) -> None:
        """Queue the sampler of a masked batch, once the steps before it have been collected.

        Until then, that step may not be waited for, and no other may be submitted.
        """

    def collect(self) -> StepOutput:
        """Wait for the oldest step. Its samples are in the order of the spans."""

    def ready(self) -> bool:
        """Whether `collect` would return at once."""

    def wait(self) -> None:
        """Until then. It changes nothing, and another thread may submit meanwhile."""

    def seconds(self, tokens: int, pairs: int = 0) -> float:
        """About what a step takes, whose prompt chunks have `pairs` of a query and a key."""

    def speculative_seconds(self, num_sequences: int, num_drafts: int) -> float:
        """Estimate the time of a step that verifies and proposes this many drafts per sequence.

        With no drafts, this is a decoding step that also updates the drafter's cache.
        """

    def drafts(self, slot: int) -> list[int]:
        """Return the drafts that the device proposed last for a slot, without waiting.

        They belong to a known step only if no later step that proposes can have sampled yet. The
        list is empty if a lookup found nothing. The slot then still holds valid tokens to verify.
        """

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
