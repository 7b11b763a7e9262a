"""What a step knows of one sequence."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from trtgen.kernels.sampling.sampler import GREEDY, Sampler

BLOCK_SIZE = 64  # The number of positions in a block of the KV cache.
MAX_DRAFTS = 15  # The most draft tokens that a step verifies for one sequence.
MAX_CHUNKS = 32  # The most prompt chunks in a step.

# The spans that a step may have, which decides the kernels that it runs.
StepMode = Literal[
    "decode",  # Every span has one token.
    "verify",  # Every span has up to 1 + MAX_DRAFTS tokens, and its later tokens may be rejected.
    "mixed",  # Up to MAX_CHUNKS spans are prompt chunks, and all others have one token.
]


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


class AdapterPages(NamedTuple):
    """Where a LoRA adapter lies in the device's pool. See graph/adapter_pool.py."""

    first: int
    num_pages: int


NO_ADAPTER = AdapterPages(first=0, num_pages=0)


class Span(msgspec.Struct, gc=False):
    """One sequence's tokens in a step: a token to decode, a prompt chunk, or drafts to verify.

    The host queues steps before it has seen the results of earlier ones, so it may know neither the
    tokens nor their positions. Such a span is *in its slot*: each of its `tokens` is `~slot`, and
    the device takes the tokens and the sequence's length from that slot. `start` is then only an
    upper bound, which is exact unless an earlier step in flight verifies drafts.
    """

    tokens: Sequence[int]
    start: int  # The position of the first token. All earlier positions are in the KV cache.
    block_table: "array[int]"  # One block for each BLOCK_SIZE positions.
    num_samples: int = 0  # A token is sampled after each of this many of the span's last tokens.
    slot: int = 0  # The row in which the device keeps the sequence's state.
    sampler: Sampler = GREEDY
    long_rope: bool = False  # The sequence has crossed the LongRoPE threshold.
    # The sliding-window blocks or recurrent states of a hybrid model, with -1 where there is none.
    hybrid_table: "array[int] | None" = None
    rope_offset: int = 0  # With M-RoPE, a token's row of the RoPE table is its position plus this.
    masked: bool = False  # Each sample gets a grammar mask. The sampler must have penalties.
    targets: Sequence[int] = ()  # If given, each sample scores this token instead of choosing one.
    proposes: bool = False  # The drafter leaves `Batch.num_drafts` new draft tokens in the slot.
    next_token: int = -1  # For a chunk that ends inside its prompt: the token that follows it.
    adapter: AdapterPages = NO_ADAPTER  # Only a batch that `has_adapters` applies it.

    @property
    def in_slot(self) -> bool:
        return self.tokens[0] < 0

    @property
    def hybrid_blocks(self) -> "array[int]":
        return self.block_table if self.hybrid_table is None else self.hybrid_table


class FlatSpans(NamedTuple):
    """The tokens of a step's spans, in one row."""

    tokens: list[int]
    positions: list[int]  # For a span in its slot, they count from the slot's length.
    rows: list[int]  # The indices of the tokens that need a row of logits.


def flatten(spans: Sequence[Span]) -> FlatSpans:
    tokens: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    for span in spans:
        first = len(tokens)
        tokens += span.tokens
        start = 0 if tokens[first] < 0 else span.start
        if len(span.tokens) == 1 == span.num_samples:  # Most spans are, and a range is slow.
            positions.append(start)
            rows.append(first)
        else:
            positions += range(start, start + len(span.tokens))
            rows += range(len(tokens) - span.num_samples, len(tokens))
    return FlatSpans(tokens, positions, rows)


def own_blocks(num_positions: int) -> "array[int]":
    """Return the block table of a sequence that has the KV cache to itself."""
    return array("i", range(blocks_for(num_positions)))


def state_table(num_blocks: int, states: Mapping[int, int]) -> "array[int]":
    """Build a hybrid table. `states` maps a number of tokens to the state that follows them."""
    known = {blocks_for(num_tokens) - 1: state for num_tokens, state in states.items()}
    return array("i", [known.get(index, -1) for index in range(num_blocks)])
