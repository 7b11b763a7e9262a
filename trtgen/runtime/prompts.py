"""Feeding a prompt to an executor in chunks of fixed sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import Buckets, Shape
from trtgen.runtime.executor import Executor


class Chunk(NamedTuple):
    shape: Shape
    start: int
    end: int


def next_chunks(buckets: Buckets, done: int, length: int) -> list[Chunk]:
    """The ways to go on with a prompt of `length` tokens, from the longest to the shortest."""
    chunks = []
    for shape in buckets.prefill_choices(done, length):
        # A chunk's padding must not run past the cache, so the last one may redo some tokens.
        start = min(done, buckets.capacity - shape.tokens)
        chunks.append(Chunk(shape, start, min(length, start + shape.tokens)))
    return chunks


def score(executor: Executor, tokens: Sequence[int]) -> NDArray[np.float32]:
    """The logits after each of `tokens`. The entry row must be free."""
    logits = np.empty((len(tokens), executor.vocabulary), np.float32)
    size = executor.buckets.score.tokens
    executor.begin(len(tokens))
    for done in range(0, len(tokens), size):
        start = min(done, executor.buckets.capacity - size)
        chunk = tokens[start : start + size]
        executor.score(chunk, start)
        logits[start : start + size] = executor.read("logits", (len(chunk), executor.vocabulary))
    return logits
