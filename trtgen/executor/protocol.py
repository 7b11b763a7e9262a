"""What the core asks of a device."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from trtgen.engine.update import WeightUpdate
from trtgen.executor.limits import Limits
from trtgen.graph.adapter_pool import AdapterPool
from trtgen.kernels.layers import BlockBytes
from trtgen.kernels.sampling.sampler import Masks
from trtgen.models.encoders.config import EncoderConfig
from trtgen.step.batch import Batch, Encode, StepOutput
from trtgen.step.drafters.drafter import Drafter


class DrafterInfo(NamedTuple):
    """What the scheduler must know about the source of draft tokens."""

    choices: tuple[int, ...]  # The numbers of drafts that a step can propose, in rising order.
    # The drafter's cache entry for a position depends on this many later tokens. A block's prefix
    # hash must cover those tokens too.
    hash_lookahead: int = 0
    # Proposing costs almost nothing, and may find nothing. So every step can propose, and
    # `Executor.drafts` shows whether verifying is worth a try.
    looks_up: bool = False
    is_fixed: bool = False  # The setting `num_draft_tokens` has made the only choice.


def drafter_info(drafter: Drafter | None, limits: Limits) -> DrafterInfo | None:
    """Keep the numbers of drafts that fit these limits. In a tiny context, none may."""
    if drafter is None:
        return None
    most_tokens = min(limits.max_rows, (limits.max_context - 1) // 2)
    choices = tuple(count for count in drafter.choices if 1 + count <= most_tokens)
    if not choices:
        return None
    return DrafterInfo(
        choices=choices,
        hash_lookahead=drafter.lookahead,
        looks_up=drafter.looks_up,
        is_fixed=drafter.is_fixed,
    )


class EncoderRunner(Protocol):
    """A vision encoder on a device."""

    config: EncoderConfig
    num_feature_rows: int  # The size of its feature cache, in tokens.

    def layer_seconds(self, num_patches: int) -> float:
        """Estimate the time of one layer for a crop."""

    def encode(self, encodes: Sequence[Encode]) -> None:
        """Run or queue a step's `encode` stage. Only the executor calls this."""

    def write_weights(self, weights: Mapping[str, NDArray[Any]]) -> None:
        """Overwrite some of the encoder's weights. No step may be queued."""


class AdapterMemory(Protocol):
    """The device's memory for LoRA adapters. It starts as zeros."""

    pool: AdapterPool

    def upload(self, first_page: int, pages: NDArray[Any]) -> Future[None]:
        """Start to overwrite pages, after the steps that were submitted and beside later ones.

        Uploads end in the order of their start. A step may use the pages once the future is done.
        """


class Executor(Protocol):
    """A model and its KV cache on a device. Batches run in the order of their submission."""

    device: str
    vocabulary: int
    limits: Limits
    drafter: DrafterInfo | None
    encoder: EncoderRunner | None
    depth: int  # This many batches may be submitted and not yet collected.

    @property
    def adapters(self) -> AdapterMemory | None:
        """The device's memory for adapters, or None if the model was loaded without them."""

    def submit(self, batch: Batch) -> None:
        """Queue a step. The batch is not read again after this."""

    def sample(self, masks: Masks) -> None:
        """Queue the rest of a masked step, once the steps before it have been collected.

        Until then, that step may not be waited for, and no other may be submitted.
        """

    def collect(self) -> StepOutput:
        """Wait for the oldest step, and return its output."""

    def ready(self) -> bool:
        """Tell whether `collect` would return at once."""

    def wait(self) -> None:
        """Wait until the oldest step is ready. Another thread may submit meanwhile."""

    def seconds(self, num_tokens: int, num_pairs: int = 0) -> float:
        """Estimate a step's time.

        `num_pairs` measures the work of attention: the query-key pairs between the step's prompt
        tokens and the positions that are already in the KV cache.
        """

    def speculative_seconds(self, num_sequences: int, num_drafts: int) -> float:
        """Estimate the time of a step that verifies and proposes this many drafts per sequence.

        With no drafts, this is a decoding step that also updates the drafter's cache.
        """

    def drafts(self, slot: int) -> list[int]:
        """Return the drafts that the device proposed last for a slot, without waiting.

        They belong to a known step only if no later step that proposes can have sampled yet. The
        list is empty if a lookup found nothing. A span may be longer than the list, but its
        further tokens are never accepted.
        """

    def extra_scoring_rows(self) -> int:
        """Return how many samples beyond `max_rows` the next batch may have, to score prompts."""

    def scoring_seconds(self, num_rows: int, num_logprobs: int) -> float:
        """Estimate the time that scoring adds for `num_rows` samples, each with `num_logprobs`."""

    def reset(self) -> None:
        """Wait for all steps and forget them. This recovers from an exception in any method."""

    def close(self) -> None:
        """Free the device's memory."""


class Runner(Protocol):
    """What both executors know of their model: an engine folder, or a user's ONNX file or plan."""

    vocabulary: int
    limits: Limits  # These are the limits that were asked for, until the KV cache has its size.
    block_bytes: BlockBytes
    drafter: Drafter | None
    encoder: EncoderRunner | None

    @property
    def adapters(self) -> AdapterMemory | None: ...

    def check(self, executor: Executor) -> None:
        """Refuse to go on if the logits are wrong."""


class LiveRunner(Protocol):
    """What the runner of an engine folder can do while no step is queued."""

    def write_weights(self, update: WeightUpdate) -> None:
        """Overwrite the target model's weights and all that derives from them, even in sleep."""

    def prepare_to_sleep(self) -> None:
        """Do all that can fail before `sleep`. After an error, the model still runs."""

    def sleep(self) -> None:
        """Free the device's memory, and with it the KV cache. A second call changes nothing."""

    def wake(self) -> None:
        """Take the memory back. After an error, the model is still asleep."""
