"""The few fixed shapes that an engine runs in."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

PROMPT_CHUNKS = (32, 128, 512)
SCORE_CHUNK = 64
DRAFT_CHUNK = 64
FIRST_WINDOW = 256
BATCHES = (1, 4, 8, 16, 24, 32, 48, 64, 128, 256, 512)
SPECULATING_ROWS = 4


class Shape(NamedTuple):
    """One graph's fixed sizes.

    `decode` takes one token for each row. `prefill` takes a chunk of one prompt and gives the
    logits of one token. `score` gives the logits and hidden states of all tokens in its chunk.
    `trial` gives the logits of a few tokens in each row, and `draft` those of each row's last.
    A chunk that fills its window starts at position 0, and does not read the cache.
    """

    kind: Literal["decode", "prefill", "score", "trial", "draft"]
    rows: int
    tokens: int
    window: int  # attention reads this many positions of the cache

    def __str__(self) -> str:
        return f"{self.kind}-{self.rows}x{self.tokens}-window{self.window}"

    @property
    def outputs(self) -> int:
        """How many rows of logits it gives."""
        return self.rows * (self.tokens if self.kind in ("score", "trial") else 1)

    @property
    def padded(self) -> bool:
        """Whether a row may have fewer tokens than fit."""
        return self.kind not in ("decode", "trial")

    @property
    def in_entry(self) -> bool:
        """Prompts run in the last row of the cache, and all else in the first rows."""
        return self.kind in ("prefill", "score")


@dataclass(frozen=True)
class Buckets:
    """Rounds any batch, chunk and position within an engine's limits up to a shape."""

    max_batch: int
    max_context: int
    stable_length: float = math.inf  # see the spec
    proposals: int = 0  # the tokens that speculation proposes for a step

    @property
    def capacity(self) -> int:
        """Positions in a row of the cache. Whole multiples of 64 keep every row aligned."""
        return -(-self.max_context // 64) * 64

    @cached_property
    def decodes(self) -> list[Shape]:
        batches = [*(rows for rows in BATCHES if rows < self.max_batch), self.max_batch]
        return [Shape("decode", rows, 1, window) for rows in batches for window in self.windows]

    @cached_property
    def trials(self) -> list[Shape]:
        small = (s for s in self.decodes if self.proposals and s.rows <= SPECULATING_ROWS)
        return [Shape("trial", shape.rows, 1 + self.proposals, shape.window) for shape in small]

    @cached_property
    def prefills(self) -> list[Shape]:
        """The shortest chunk serves the shortest prompts. The others come in every window."""
        shortest, *others = (min(tokens, self.capacity) for tokens in PROMPT_CHUNKS)
        return [Shape("prefill", 1, shortest, shortest)] + [
            Shape("prefill", 1, tokens, window)
            for tokens in sorted(set(others))
            for window in self.windows
            if window >= tokens
        ]

    @property
    def score(self) -> Shape:
        return Shape("score", 1, SCORE_CHUNK, self.capacity)

    @property
    def shapes(self) -> list[Shape]:
        return [*self.decodes, *self.prefills, *self.trials, self.score]

    def decode(self, rows: int, length: int) -> Shape:
        """The smallest shape for `rows` sequences of at most `length` tokens."""
        return next(s for s in self.decodes if s.rows >= rows and s.window >= length)

    def trial(self, rows: int, length: int) -> Shape | None:
        """The same for a speculative step, if there is one."""
        return next((s for s in self.trials if s.rows >= rows and s.window >= length), None)

    def prefill_choices(self, start: int, length: int) -> list[Shape]:
        """The shapes for a prompt's next chunk, longest first. Only that one may take the rest."""
        choices: dict[int, Shape] = {}
        for shape in self.prefills:
            end = length if shape.tokens == PROMPT_CHUNKS[0] else min(length, start + shape.tokens)
            goes_on = shape.window > shape.tokens or shape.tokens == self.capacity
            if shape.window >= end and (goes_on or start == 0):
                choices.setdefault(shape.tokens, shape)
                if shape.tokens >= length - start:
                    break
        return list(reversed(choices.values()))

    def first_row(self, shape: Shape) -> int:
        return self.max_batch - 1 if shape.in_entry else 0

    @property
    def windows(self) -> list[int]:
        return _doublings(FIRST_WINDOW, self.capacity)


class DraftBuckets(Buckets):
    """The shapes of a draft model, for a target with the same fields."""

    @property
    def shapes(self) -> list[Shape]:
        return [*self.prefills, *(shape for v in self.trials for shape in draft_shapes(v))]


def draft_shapes(trial: Shape) -> tuple[Shape, Shape]:
    """A draft reads each row's latest tokens, which it may have missed, and then goes on."""
    _, rows, _, window = trial
    return Shape("draft", rows, DRAFT_CHUNK, window), Shape("decode", rows, 1, window)


def _doublings(first: int, last: int) -> list[int]:
    return [first, *_doublings(2 * first, last)] if first < last else [last]
