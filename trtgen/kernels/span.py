"""What a step knows of one sequence."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from trtgen.kernels.sampling.sampler import GREEDY, Sampler

BLOCK_SIZE = 64  # positions in a block of the KV cache
LAST_SAMPLED = (-1,)  # as a span's tokens: the one that the device sampled last for its slot


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


@dataclass(slots=True)
class Span:
    """Tokens that follow one another: one to decode, a chunk of a prompt, or one with drafts."""

    tokens: Sequence[int]
    start: int  # the position of the first. All before it are in the KV cache.
    block_table: "array[int]"  # the block of each BLOCK_SIZE positions, up to the span's end
    samples: int = 0  # a token is sampled after each of this many of its last tokens
    slot: int = 0  # where the device keeps the sequence's last token and penalties
    sampler: Sampler = GREEDY
    long: bool = False  # the sequence has passed the threshold of `longrope`
