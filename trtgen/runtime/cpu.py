"""The CPU executor: ONNX Runtime runs the graphs that TensorRT gets, and NumPy samples."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.folder import Engine
from trtgen.engine.ort import Session
from trtgen.graph.inputs import cache_planes, cache_shape, rotary_tables
from trtgen.graph.shapes import PROMPT_CHUNKS, Shape
from trtgen.runtime import sampling
from trtgen.runtime.memory import does_not_fit, output_sizes
from trtgen.runtime.options import Options
from trtgen.runtime.sampling import Draw


class CpuExecutor:
    device = "cpu"
    depth = 1  # a step runs when it is launched, so running ahead would only delay tokens

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.buckets = buckets = engine.buckets
        spec, self._entry = engine.spec, buckets.max_batch - 1
        try:
            self._cache = np.zeros(cache_shape(spec, buckets), engine.dtype)
        except MemoryError:
            raise does_not_fit(engine, "this machine") from None
        self._samplers = np.zeros(buckets.max_batch, sampling.sampler_dtype(spec.vocabulary))
        self._tokens, self._positions = np.zeros((2, buckets.max_batch), np.int64)
        self._chunk = {
            name: np.zeros(size, np.int64)
            for name, size in {"tokens": max(PROMPT_CHUNKS), "positions": 1, "last": 1}.items()
        }
        self._outputs = {n: np.zeros(size, np.float32) for n, size in output_sizes(engine).items()}
        self._logits = self._outputs["logits"].reshape(-1, spec.vocabulary)
        self._tables = rotary_tables(spec, buckets.capacity)
        self._sessions: dict[Shape, Session] = {}
        self._draws: deque[list[Draw]] = deque()

    def clear(self) -> None:
        self._cache[:, self._entry] = 0

    def configure(self, options: Options, prompt: Sequence[int], new: Sequence[int]) -> None:
        sampling.start(self._samplers[self._entry], options, prompt, new)

    def prefill(self, shape: Shape, tokens: Sequence[int], start: int) -> None:
        self._run_chunk(shape, tokens, start)
        self._positions[self._entry] = start + len(tokens) - 1
        self._draws.append([self._draw(self._entry, self._logits[0])])

    def move(self, source: int, target: int, length: int) -> None:
        keys, values = self._cache[0::2], self._cache[1::2]
        values = values.reshape(*values.shape[:3], -1, self.buckets.capacity).swapaxes(3, 4)
        for cache in (keys, values):
            cache[:, target, :, :length] = cache[:, source, :, :length]
            cache[:, target, :, length:] = 0
        for array in (self._samplers, self._tokens, self._positions):
            array[target] = array[source]

    def feed(self, tokens: Sequence[int]) -> None:
        self._tokens[: len(tokens)] = tokens

    def decode(self, shape: Shape, rows: int) -> None:
        self._session(shape).run()
        self._draws.append([self._draw(row, self._logits[row]) for row in range(rows)])

    def score(self, tokens: Sequence[int], start: int) -> None:
        self._run_chunk(self.buckets.score, tokens, start)

    def collect(self) -> list[Draw]:
        return self._draws.popleft()

    def read(self, output: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self._outputs[output][: math.prod(shape)].reshape(shape).copy()

    def reset(self) -> None:
        self._draws.clear()

    def close(self) -> None:
        self._sessions.clear()
        del self._cache

    def _run_chunk(self, shape: Shape, tokens: Sequence[int], start: int) -> None:
        self._chunk["tokens"][:] = tokens[-1]
        self._chunk["tokens"][: len(tokens)] = tokens
        self._chunk["positions"][0], self._chunk["last"][0] = start, len(tokens) - 1
        self._session(shape).run()

    def _draw(self, row: int, logits: NDArray[np.float32]) -> Draw:
        position = int(self._positions[row]) + 1
        draw = sampling.sample(self._samplers[row], logits, position, time.perf_counter())
        self._tokens[row] = max(draw.token, 0)
        self._positions[row] = min(position, self.buckets.max_context - 1)
        return draw

    def _session(self, shape: Shape) -> Session:
        if shape not in self._sessions:
            inputs: dict[str, NDArray[Any]]
            if shape.kind == "decode":
                row, inputs = 0, {"tokens": self._tokens, "positions": self._positions}
            else:
                row, inputs = self._entry, self._chunk
            cache = dict(zip(cache_planes(self._engine.spec), self._cache[:, row], strict=True))
            session = Session(self._engine.graph(shape))
            session.bind(
                self._engine.weights.arrays | self._tables | self._outputs | inputs | cache
            )
            self._sessions[shape] = session
        return self._sessions[shape]
