"""Proposing tokens for a speculative step, in NumPy. cuda/speculate.cu must agree with it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import DRAFT_CHUNK, SPECULATING_ROWS, Buckets, Shape, draft_shapes
from trtgen.runtime import sampling
from trtgen.runtime.cpu.network import Inputs, Network
from trtgen.runtime.prospects import LONGEST_MATCH

Integers = NDArray[np.int64]


class Proposer:
    """It gives the inputs of a `trial` shape: each row's latest token, and then its proposals."""

    def __init__(self, buckets: Buckets, draft: Network | None) -> None:
        self._buckets, self._draft = buckets, draft
        self._inputs, self._draft_inputs = (
            {name: np.zeros(SPECULATING_ROWS * DRAFT_CHUNK, np.int64) for name in names}
            for names in (("tokens", "positions"), ("tokens", "positions", "last"))
        )

    def given(self, shape: Shape, tokens: Sequence[int], positions: Integers) -> Inputs:
        self._inputs["tokens"][: shape.outputs] = tokens
        # Only an idle row can be too near the end of its cache.
        starts = positions[: shape.rows].clip(max=self._buckets.capacity - shape.tokens)
        self._inputs["positions"][: shape.rows] = starts
        return self._inputs

    def propose(self, shape: Shape, samplers: NDArray[np.void], positions: Integers) -> Inputs:
        samplers, positions = samplers[: shape.rows], positions[: shape.rows]
        texts = [s["history"][: last + 1] for s, last in zip(samplers, positions, strict=True)]
        if self._draft:
            proposals = self._drafted(self._draft, shape, samplers.copy(), positions)
        else:
            proposals = [look_up(text, shape.tokens - 1) for text in texts]
        rows = zip(texts, proposals, strict=True)
        return self.given(shape, [t for text, own in rows for t in (text[-1], *own)], positions)

    def recall(self, chunk: Shape, samplers: NDArray[np.void], ends: Integers) -> Inputs:
        """The inputs of a `draft` shape: each row's tokens up to the position in `ends`."""
        inputs = self._draft_inputs
        for row, last in enumerate(ends[: chunk.rows].clip(min=0)):
            start = max(0, last + 1 - DRAFT_CHUNK)
            inputs["positions"][row], inputs["last"][row] = start, last - start
            positions = np.arange(start, start + DRAFT_CHUNK).clip(max=last)
            inputs["tokens"].reshape(-1, DRAFT_CHUNK)[row] = samplers[row]["history"][positions]
        return inputs

    def _drafted(
        self, draft: Network, shape: Shape, samplers: NDArray[np.void], ends: Integers
    ) -> list[list[int]]:
        """The draft draws with each row's own noise, and so often draws the same."""
        chunk, decode = draft_shapes(shape)
        inputs = self.recall(chunk, samplers, ends)
        logits = draft.outputs["logits"].reshape(-1, draft.vocabulary)
        proposals: list[list[int]] = [[] for _ in ends]
        for index in range(shape.tokens - 1):
            draft.run(decode if index else chunk, inputs)
            for row, end in enumerate(ends.tolist()):
                position = min(end + 1 + index, self._buckets.max_context - 1)
                token = max(sampling.sample(samplers[row], logits[row], position, 0).token, 0)
                inputs["tokens"][row], inputs["positions"][row] = token, position
                proposals[row].append(token)
        return proposals


def look_up(text: Integers, count: int) -> list[int]:
    """What followed the latest of the longest matches of the text's end, over and over."""
    start, ends = 0, np.arange(len(text) - 1)
    for length in range(min(LONGEST_MATCH, len(text))):
        ends = ends[ends >= length]
        ends = ends[text[ends - length] == text[-1 - length]]
        start = ends[-1] + 1 if ends.size else start
    return [int(token) for token in np.resize(text[start:], count)]
