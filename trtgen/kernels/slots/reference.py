"""A slot in Python. The CPU executor uses this, and the CUDA kernels must agree with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trtgen.kernels.sampling.reference import PenaltyState
from trtgen.kernels.span import MAX_DRAFTS, Span

# An n-gram counts as a match from the first length on, and is compared up to the second.
SHORTEST_MATCH = 3
LONGEST_MATCH = 8


@dataclass
class Slot:
    """What the device knows of one running sequence."""

    length: int = 0  # The number of positions in the KV cache.
    # The token at position `length`, and then the draft tokens.
    tokens: list[int] = field(default_factory=lambda: [0] * (1 + MAX_DRAFTS))
    num_drafts: int = 0  # Any tokens behind this many drafts are never accepted.
    penalties: PenaltyState | None = None

    def resolve(self, span: Span) -> Span:
        """Return a span that is in this slot, with its real tokens and start."""
        return replace(span, tokens=self.tokens[: len(span.tokens)], start=self.length)

    def commit(self, token: int, position: int, has_penalties: bool) -> None:
        """Make a sampled token the last one of the sequence."""
        self.tokens[0] = max(token, 0)  # Steps that are already queued must get a real token.
        self.length = position
        if has_penalties and self.penalties:
            self.penalties.count(self.tokens[0])


def count_accepted(drafts: Sequence[int], sampled: Sequence[int]) -> int:
    """Count the drafts before the first that differs from the token sampled for its position."""
    wrong = (index for index, draft in enumerate(drafts) if draft != sampled[index])
    return next(wrong, len(drafts))


def match_ngrams(text: NDArray[np.int32], num_drafts: int) -> tuple[list[int], bool]:
    """Find the latest of the longest earlier copies of the text's end.

    Return what followed that copy, and whether the copy is long enough to count as a match.
    """
    ends = np.arange(len(text) - 1)
    start = longest = 0
    for length in range(min(LONGEST_MATCH, len(text))):
        ends = ends[ends >= length]
        ends = ends[text[ends - length] == text[-1 - length]]
        if not ends.size:
            break
        start = ends[-1] + 1
        longest = length + 1
    # A copy that reaches the end of the text goes on repeating itself.
    return np.resize(text[start:], num_drafts).tolist(), longest >= SHORTEST_MATCH
