"""An engine folder's graphs, on the CPU."""

import numpy as np

from trtgen.backends.ort import Session
from trtgen.engine.folder import Engine
from trtgen.graph.inputs import cache_planes, cache_shape
from trtgen.graph.shapes import Shape
from trtgen.runtime.cpu.network import Inputs
from trtgen.runtime.memory import does_not_fit, output_sizes


class EngineNetwork:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.buckets, self.vocabulary = engine.buckets, engine.vocabulary
        try:
            self.cache = np.zeros(cache_shape(engine.spec, self.buckets), engine.dtype)
            weights = engine.weights.load()
        except MemoryError:
            raise does_not_fit(engine, "this machine") from None
        self.outputs = {n: np.zeros(size, np.float32) for n, size in output_sizes(engine).items()}
        self._constants = weights | engine.tables(weights)
        self._sessions: dict[Shape, Session] = {}

    def run(self, shape: Shape, inputs: Inputs) -> None:
        if shape not in self._sessions:
            planes = self.cache[:, self.buckets.first_row(shape)]
            cache = dict(zip(cache_planes(self._engine.spec), planes, strict=True))
            session = Session(self._engine.graph(shape))
            session.bind({**self._constants, **self.outputs, **inputs, **cache})
            self._sessions[shape] = session
        self._sessions[shape].run()

    def move(self, source: int, target: int, length: int) -> None:
        keys, values = self.cache[0::2], self.cache[1::2]
        values = values.reshape(*values.shape[:3], -1, self.buckets.capacity).swapaxes(3, 4)
        for cache in (keys, values):
            cache[:, target, :, :length] = cache[:, source, :, :length]
            cache[:, target, :, length:] = 0
