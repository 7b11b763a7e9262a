"""The few fixed shapes that an engine runs in."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

PROMPT_CHUNKS = (32, 128, 512)
SCORE_CHUNK = 64
FIRST_WINDOW = 256


class Shape(NamedTuple):
    """One graph's fixed sizes.

    `decode` takes one token for each row. `prefill` takes a chunk of one prompt and gives the
    logits of one token. `score` gives the logits and hidden states of all tokens in its chunk.
    A chunk that fills its window starts at position 0, and does not read the cache.
    """

    kind: Literal["decode", "prefill", "score"]
    rows: int
    tokens: int
    window: int  # attention reads this many positions of the cache

    def __str__(self) -> str:
        return f"{self.kind}-{self.rows}x{self.tokens}-window{self.window}"

    @property
    def outputs(self) -> int:
        """How many rows of logits it gives."""
        return self.tokens if self.kind == "score" else self.rows


@dataclass(frozen=True)
class Buckets:
    """Rounds any batch, chunk and position within an engine's limits up to a shape."""

    max_batch: int
    max_context: int
    stable_length: float = math.inf  # see the spec

    @property
    def capacity(self) -> int:
        """Positions in a row of the cache. Whole multiples of 64 keep every row aligned."""
        return -(-self.max_context // 64) * 64

    @cached_property
    def decodes(self) -> list[Shape]:
        batches = _ladder(1, 4, self.max_batch)
        return [Shape("decode", rows, 1, window) for rows in batches for window in self.windows]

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
        return [*self.decodes, *self.prefills, self.score]

    def decode(self, rows: int, length: int) -> Shape:
        """The smallest shape for `rows` sequences of at most `length` tokens."""
        return next(s for s in self.decodes if s.rows >= rows and s.window >= length)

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
        """Decoding runs in the first rows of the cache, and chunks in the last."""
        return 0 if shape.kind == "decode" else self.max_batch - 1

    @property
    def windows(self) -> list[int]:
        return _ladder(FIRST_WINDOW, 2, self.capacity)


def _ladder(first: int, factor: int, last: int) -> list[int]:
    return [first, *_ladder(first * factor, factor, last)] if first < last else [last]
