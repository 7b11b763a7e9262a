"""The layout of a recurrent state, which can go back a few positions to undo rejected drafts.

Each token decays a head's matrix and adds a rank-one update: S = exp(log_decay) * S + update key'.
A state holds the matrices as they were at an earlier position, the *base position*, and rings with
what each token since then has added. Position p has the slot p modulo a ring's length. A span that
starts at p uses the slots from the base position up to p and ignores all others, so starting at an
earlier position undoes the later tokens.
"""

from dataclasses import asdict, dataclass
from typing import Self

from trtgen.models.config import Delta

MAX_RECURRENT_DRAFTS = 7  # The most draft tokens that a model with recurrent layers can verify.
MAX_PENDING = 1 + MAX_RECURRENT_DRAFTS  # The most positions that the matrices may lag behind.
RING_SLOTS = 2 * MAX_PENDING  # Some programs write new slots while others read the pending ones.


@dataclass(frozen=True, kw_only=True)
class StateLayout(Delta):
    """The offsets of a state's parts, in FP32 items. It starts with the matrices.

    matrices         [value_heads, value_dim, key_dim]
    base_positions   [value_heads, value_dim], so that no two programs of a kernel share one
    updates          [RING_SLOTS, value_heads, value_dim]
    keys             [RING_SLOTS, key_heads, key_dim]
    log_decays       [RING_SLOTS, value_heads]
    conv_inputs      [conv_slots, channels]
    """

    @classmethod
    def of(cls, delta: Delta) -> Self:
        return cls(**asdict(delta))

    @property
    def conv_slots(self) -> int:
        """The convolution needs the inputs before a span, and those of the span may be undone."""
        return self.taps - 1 + MAX_PENDING

    @property
    def base_positions(self) -> int:
        return self.value_heads * self.value_dim * self.key_dim

    @property
    def updates(self) -> int:
        return self.base_positions + self.value_heads * self.value_dim

    @property
    def keys(self) -> int:
        return self.updates + RING_SLOTS * self.value_heads * self.value_dim

    @property
    def log_decays(self) -> int:
        return self.keys + RING_SLOTS * self.key_heads * self.key_dim

    @property
    def conv_inputs(self) -> int:
        return self.log_decays + RING_SLOTS * self.value_heads

    @property
    def size(self) -> int:
        return self.conv_inputs + self.conv_slots * self.channels
