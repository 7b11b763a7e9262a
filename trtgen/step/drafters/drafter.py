"""What a step asks of a source of draft tokens."""

from abc import ABC, abstractmethod
from functools import cached_property

from trtgen.models.config import ModelConfig
from trtgen.step.model import Model
from trtgen.step.ops import Op
from trtgen.step.shape import PassShape, ProposalShape


class Drafter(ABC):
    """A source of draft tokens for speculative decoding.

    A drafter keeps a cache of its own, in the blocks of the target's block tables. So prefix
    caching and preemption cover that cache too.
    """

    choices: tuple[int, ...]  # The numbers of drafts that are worth a step shape, in rising order.
    max_drafts: int  # The most that a user may ask for.
    is_fixed: bool = False  # The user has chosen the number of drafts.
    vocabulary: int  # The width of its rows of logits.
    model: Model | None = None
    lookahead: int = 0  # With 1, its cache entry for a position depends on the following token.
    looks_up: bool = False  # It searches the text, in a cache of token ids.

    @abstractmethod
    def update(self, shape: PassShape) -> list[Op]:
        """Return the ops that add all tokens of the target's pass to the drafter's cache."""

    @abstractmethod
    def propose(self, shape: ProposalShape) -> list[Op]:
        """Return the ops that leave new drafts in the slots of the proposing sequences."""

    def proposal_pass(self, shape: ProposalShape) -> PassShape:
        """Describe each pass of `propose`. By default a pass has one token for each sequence."""
        return PassShape("decode", shape.num_sequences, shape.num_sequences, proposal=True)

    def num_passes(self, num_drafts: int) -> int:
        """Count the passes through the drafter's model that propose this many drafts."""
        return num_drafts

    @cached_property
    def relative_size(self) -> float:
        """Estimate the share of the target's weights that one pass of the drafter reads."""
        if not (self.model and self.model.target):
            return 0
        return _weights_read(self.model.config) / _weights_read(self.model.target.config)


def _weights_read(config: ModelConfig) -> int:
    return config.active_weights + config.vocabulary * config.hidden
