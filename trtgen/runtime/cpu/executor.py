"""Rows and sampling on the CPU, around a network."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import PROMPT_CHUNKS, Shape
from trtgen.runtime import sampling
from trtgen.runtime.cpu.network import Inputs, Network
from trtgen.runtime.cpu.proposer import Proposer
from trtgen.runtime.sampling import Draw
from trtgen.sampling_params import SamplingParams


class CpuExecutor:
    device = "cpu"
    depth = 1  # a step runs when it is launched, so running ahead would only delay tokens

    def __init__(self, network: Network, draft: Network | None = None) -> None:
        self._network, self._draft, self.drafts = network, draft, draft is not None
        self.buckets, self.vocabulary = network.buckets, network.vocabulary
        rows, self._entry = self.buckets.max_batch, self.buckets.max_batch - 1
        self._samplers = np.zeros(rows, sampling.sampler_dtype(self.vocabulary, self.buckets))
        self._tokens, self._positions = np.zeros((2, rows), np.int64)
        sizes = {"tokens": max(PROMPT_CHUNKS), "positions": 1, "last": 1, "length": 1}
        self._chunk = {name: np.zeros(size, np.int64) for name, size in sizes.items()}
        self._logits = network.outputs["logits"].reshape(-1, self.vocabulary)
        self._draws: deque[list[list[Draw]]] = deque()
        self._proposer = Proposer(self.buckets, draft)
        self.seconds: dict[Shape, float] = {}
        self.move_seconds = 0.0
        self._warm: set[Shape] = set()

    def begin(self, length: int, source: int = 0, cached: int = 0) -> None:
        self._move_caches(source, self._entry, cached)
        self._chunk["length"][0] = length

    def configure(self, options: SamplingParams, prompt: Sequence[int], new: Sequence[int]) -> None:
        sampling.start(self._samplers[self._entry], options, prompt, new)

    def prefill(self, shape: Shape, tokens: Sequence[int], start: int) -> None:
        with self._timed(shape):
            self._run_chunk(shape, tokens, start)
            if self._draft:
                self._draft.run(shape, self._chunk)
        self._positions[self._entry] = start + len(tokens) - 1
        self._draws.append([[self._draw(self._entry, self._logits[0])]])

    def move(self, source: int, target: int, length: int) -> None:
        self._move_caches(source, target, length)
        for array in (self._samplers, self._tokens, self._positions):
            array[target] = array[source]

    def feed(self, tokens: Sequence[int]) -> None:
        self._tokens[: len(tokens)] = tokens

    def decode(self, shape: Shape, rows: int) -> None:
        with self._timed(shape):
            inputs: Inputs = {"tokens": self._tokens, "positions": self._positions}
            if shape.kind == "trial":
                inputs = self._proposer.propose(shape, self._samplers, self._positions)
            self._network.run(shape, inputs)
        fed = inputs["tokens"][: shape.outputs].reshape(shape.rows, -1).tolist()
        self._draws.append([self._draw_while_proposed(row, fed[row]) for row in range(rows)])

    def catch_up(self, shape: Shape, behind: int) -> None:
        assert self._draft
        with self._timed(shape):
            self._draft.run(
                shape, self._proposer.recall(shape, self._samplers, self._positions - behind)
            )

    def try_tokens(self, shape: Shape, tokens: Sequence[int]) -> None:
        self._network.run(shape, self._proposer.given(shape, tokens, self._positions))

    def score(self, tokens: Sequence[int], start: int) -> None:
        self._run_chunk(self.buckets.score, tokens, start)

    def finished(self) -> bool:
        return True

    def collect(self) -> list[list[Draw]]:
        return self._draws.popleft()

    def read(self, output: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self._network.outputs[output][: math.prod(shape)].reshape(shape).copy()

    def reset(self) -> None:
        self._draws.clear()

    def close(self) -> None:
        del self._network, self._draft, self._proposer

    def _run_chunk(self, shape: Shape, tokens: Sequence[int], start: int) -> None:
        self._chunk["tokens"][:] = tokens[-1]
        self._chunk["tokens"][: len(tokens)] = tokens
        self._chunk["positions"][0], self._chunk["last"][0] = start, len(tokens) - 1
        self._network.run(shape, self._chunk)

    def _move_caches(self, source: int, target: int, length: int) -> None:
        for network in filter(None, (self._network, self._draft)):
            network.move(source, target, length)

    @contextmanager
    def _timed(self, shape: Shape) -> Iterator[None]:
        """A shape's quickest run counts, but not its first, which also opens a session."""
        started = time.perf_counter()
        yield
        if shape in self._warm:
            seconds = time.perf_counter() - started
            self.seconds[shape] = min(seconds, self.seconds.get(shape, seconds))
        self._warm.add(shape)

    def _draw_while_proposed(self, row: int, fed: list[int]) -> list[Draw]:
        """A token's logits count only if it is the one that was drawn for its place."""
        logits = self._logits[row * len(fed) :]
        draws = [self._draw(row, logits[0])]
        while len(draws) < len(fed) and draws[-1].token == fed[len(draws)]:
            draws.append(self._draw(row, logits[len(draws)]))
        return draws

    def _draw(self, row: int, logits: NDArray[np.float32]) -> Draw:
        position = int(self._positions[row]) + 1
        draw = sampling.sample(self._samplers[row], logits, position, time.perf_counter())
        self._tokens[row] = max(draw.token, 0)
        self._positions[row] = min(position, self.buckets.max_context - 1)
        return draw
