"""Feeding a prompt to an executor in chunks of fixed sizes."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import Buckets, Shape
from trtgen.runtime.executor import Executor


def chunks(buckets: Buckets, length: int) -> Iterator[tuple[Shape, int, int]]:
    """The shape, start and end of each chunk of a prompt."""
    done = 0
    while done < length:
        shape = buckets.prefill(done, length)
        # A chunk's padding must not run past the cache, so the last one may redo some tokens.
        start = min(done, buckets.capacity - shape.tokens)
        done = min(length, start + shape.tokens)
        yield shape, start, done


def score(executor: Executor, tokens: Sequence[int]) -> NDArray[np.float32]:
    """The logits after each of `tokens`. The entry row must be free."""
    logits = np.empty((len(tokens), executor.vocabulary), np.float32)
    size = executor.buckets.score.tokens
    executor.clear(len(tokens))
    for done in range(0, len(tokens), size):
        start = min(done, executor.buckets.capacity - size)
        chunk = tokens[start : start + size]
        executor.score(chunk, start)
        logits[start : start + size] = executor.read("logits", (len(chunk), executor.vocabulary))
    return logits
