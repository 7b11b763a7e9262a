"""Rows and sampling on the CPU, around a network."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import PROMPT_CHUNKS, Buckets, Shape
from trtgen.runtime import sampling
from trtgen.runtime.options import Options
from trtgen.runtime.sampling import Draw

Inputs = Mapping[str, NDArray[np.int64]]


class Network(Protocol):
    """A model with its cache."""

    buckets: Buckets
    vocabulary: int
    outputs: dict[str, NDArray[np.float32]]  # flat

    def run(self, shape: Shape, inputs: Inputs) -> None:
        """Fill the cache and the outputs. A shape always comes with the same input arrays."""

    def move(self, source: int, target: int, length: int) -> None:
        """Copy `length` positions of a row's cache, and zero the rest of the target's."""


class CpuExecutor:
    device = "cpu"
    depth = 1  # a step runs when it is launched, so running ahead would only delay tokens

    def __init__(self, network: Network) -> None:
        self._network = network
        self.buckets, self.vocabulary = network.buckets, network.vocabulary
        rows, self._entry = self.buckets.max_batch, self.buckets.max_batch - 1
        self._samplers = np.zeros(rows, sampling.sampler_dtype(self.vocabulary))
        self._tokens, self._positions = np.zeros((2, rows), np.int64)
        sizes = {"tokens": max(PROMPT_CHUNKS), "positions": 1, "last": 1, "length": 1}
        self._chunk = {name: np.zeros(size, np.int64) for name, size in sizes.items()}
        self._logits = network.outputs["logits"].reshape(-1, self.vocabulary)
        self._draws: deque[list[Draw]] = deque()
        self.seconds: dict[Shape, float] = {}

    def begin(self, length: int, source: int = 0, cached: int = 0) -> None:
        self._network.move(source, self._entry, cached)
        self._chunk["length"][0] = length

    def configure(self, options: Options, prompt: Sequence[int], new: Sequence[int]) -> None:
        sampling.start(self._samplers[self._entry], options, prompt, new)

    def prefill(self, shape: Shape, tokens: Sequence[int], start: int) -> None:
        self._run_chunk(shape, tokens, start)
        self._positions[self._entry] = start + len(tokens) - 1
        self._draws.append([self._draw(self._entry, self._logits[0])])

    def move(self, source: int, target: int, length: int) -> None:
        self._network.move(source, target, length)
        for array in (self._samplers, self._tokens, self._positions):
            array[target] = array[source]

    def feed(self, tokens: Sequence[int]) -> None:
        self._tokens[: len(tokens)] = tokens

    def decode(self, shape: Shape, rows: int) -> None:
        self._run(shape, {"tokens": self._tokens, "positions": self._positions})
        self._draws.append([self._draw(row, self._logits[row]) for row in range(rows)])

    def score(self, tokens: Sequence[int], start: int) -> None:
        self._run_chunk(self.buckets.score, tokens, start)

    def finished(self) -> bool:
        return True

    def collect(self) -> list[Draw]:
        return self._draws.popleft()

    def read(self, output: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self._network.outputs[output][: math.prod(shape)].reshape(shape).copy()

    def reset(self) -> None:
        self._draws.clear()

    def close(self) -> None:
        del self._network

    def _run_chunk(self, shape: Shape, tokens: Sequence[int], start: int) -> None:
        self._chunk["tokens"][:] = tokens[-1]
        self._chunk["tokens"][: len(tokens)] = tokens
        self._chunk["positions"][0], self._chunk["last"][0] = start, len(tokens) - 1
        self._run(shape, self._chunk)

    def _run(self, shape: Shape, inputs: Inputs) -> None:
        started = time.perf_counter()
        self._network.run(shape, inputs)
        self.seconds[shape] = time.perf_counter() - started

    def _draw(self, row: int, logits: NDArray[np.float32]) -> Draw:
        position = int(self._positions[row]) + 1
        draw = sampling.sample(self._samplers[row], logits, position, time.perf_counter())
        self._tokens[row] = max(draw.token, 0)
        self._positions[row] = min(position, self.buckets.max_context - 1)
        return draw
