"""What a step knows of one sequence."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from trtgen.kernels.sampling.sampler import GREEDY, Sampler

BLOCK_SIZE = 64  # positions in a block of the KV cache


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class Span(msgspec.Struct, gc=False):
    """Tokens that follow one another: one to decode, a chunk of a prompt, or one with drafts."""

    tokens: Sequence[int]  # `~slot` stands for the token that the device sampled last for the slot
    start: int  # the position of the first. All before it are in the KV cache.
    block_table: "array[int]"  # the block of each BLOCK_SIZE positions, up to the span's end
    samples: int = 0  # a token is sampled after each of this many of its last tokens
    slot: int = 0  # where the device keeps the sequence's last token and penalties
    sampler: Sampler = GREEDY
    long: bool = False  # the sequence has passed the threshold of `longrope`
    masked: bool = False  # each of its samples gets a mask. Its sampler must be one that `adjusts`.
    targets: Sequence[int] = ()  # if any: each sample's token, which is scored and not chosen
    recent_table: "array[int] | None" = None  # the same for recent blocks, or -1. See layers.py.

    @property
    def recent_blocks(self) -> "array[int]":
        return self.block_table if self.recent_table is None else self.recent_table


class Flat(NamedTuple):
    """Spans as the pieces take them."""

    tokens: list[int]
    positions: list[int]
    rows: list[int]  # the tokens whose logits are wanted


def flatten(spans: Sequence[Span]) -> Flat:
    tokens, positions, rows = flat = Flat([], [], [])
    for span in spans:
        first = len(tokens)
        tokens += span.tokens
        if len(span.tokens) == 1 == span.samples:  # as most are, and a range is slow to make
            positions.append(span.start)
            rows.append(first)
        else:
            positions += range(span.start, span.start + len(span.tokens))
            rows += range(len(tokens) - span.samples, len(tokens))
    return flat


def own_blocks(positions: int) -> "array[int]":
    """The block table of a sequence that has the KV cache to itself."""
    return array("i", range(blocks_for(positions)))


def state_table(blocks: int, states: Mapping[int, int]) -> "array[int]":
    """A recent table, from the recent block that has the state after each number of tokens."""
    known = {blocks_for(tokens) - 1: block for tokens, block in states.items()}
    return array("i", [known.get(index, -1) for index in range(blocks)])
