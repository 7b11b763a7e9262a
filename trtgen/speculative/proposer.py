"""What the core asks of a source of draft tokens."""

from array import array
from collections.abc import Mapping
from typing import Protocol, TypeVar

from trtgen.kernels.sampling.sampler import Penalties, Sampler


class Subject(Protocol):
    """What a proposer knows of a sequence."""

    tokens: list[int]
    block_table: "array[int]"  # it has room for the drafts
    slot: int
    sampler: Sampler
    long_rope: bool  # it has passed the threshold of the target's `longrope`
    drafted: int  # the positions that a draft model has in its KV cache

    def penalties(self) -> Penalties: ...


S = TypeVar("S", bound=Subject)


class Proposer(Protocol):
    count: int  # of draft tokens, at most

    def is_promising(self, sequence: Subject, thrifty: bool) -> bool:
        """If we are `thrifty`, a guess that is merely possible will not do."""

    def catch_up_seconds(self, sequence: Subject) -> float:
        """What reading its text takes, before the next proposal for it."""

    def seconds(self, sequences: int, count: int) -> float:
        """What proposing takes."""

    def propose(self, counts: Mapping[S, int]) -> dict[S, list[int]]:
        """Up to so many tokens for each sequence."""

    def reset(self) -> None: ...

    def close(self) -> None: ...
