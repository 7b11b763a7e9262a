"""All the memory that the CUDA executor uses. It is allocated once and never moves."""

import numpy as np

from trtgen.engine.folder import Engine
from trtgen.graph.inputs import cache_planes, rotary_tables
from trtgen.graph.shapes import PROMPT_CHUNKS, Shape
from trtgen.runtime.cuda.driver import Gpu
from trtgen.runtime.cuda.kernels import DRAW, EXCHANGE_BYTES, RING
from trtgen.runtime.memory import cache_bytes, output_sizes
from trtgen.runtime.sampling import sampler_dtype

# A prompt chunk travels in one copy. TensorRT wants each of its inputs at a multiple of 256 bytes.
CHUNK = np.dtype(
    {
        "names": ["positions", "fed", "last", "tokens"],
        "formats": ["i8", "i8", "i8", ("i8", max(PROMPT_CHUNKS))],
        "offsets": [0, 8, 256, 512],
    }
)
INDEX = 8  # bytes in a token or a position


class Buffers:
    def __init__(self, gpu: Gpu, engine: Engine) -> None:
        self._engine = engine
        spec, rows = engine.spec, engine.buckets.max_batch
        self.sampler = sampler_dtype(spec.vocabulary)

        weights = gpu.zeros(engine.weights.bytes.size)
        gpu.upload(weights, engine.weights.bytes)
        self.named = {name: weights + offset for name, offset in engine.weights.offsets.items()}
        for name, table in rotary_tables(spec, engine.buckets.capacity).items():
            self.named[name] = gpu.zeros(table.nbytes)
            gpu.upload(self.named[name], table)
        self.named |= {name: gpu.zeros(4 * size) for name, size in output_sizes(engine).items()}

        self.cache = gpu.zeros(cache_bytes(engine))
        self.tokens = gpu.zeros(rows * INDEX)
        self.positions = gpu.zeros(rows * INDEX)
        self.samplers = gpu.zeros(rows * self.sampler.itemsize)
        self.chunk = gpu.zeros(CHUNK.itemsize)
        self.control = gpu.zeros(3 * 4)
        self._scores = gpu.zeros(rows * spec.vocabulary * 4)
        self._exchanges = gpu.zeros(rows * EXCHANGE_BYTES)

        # On the host, each step in flight has its own place for what it takes and gives.
        self.chunk_ring = gpu.pinned(RING, CHUNK)
        self.sampler_ring = gpu.pinned(RING, self.sampler)
        self.draw_ring = gpu.pinned(RING * rows, DRAW).reshape(RING, rows)

    def engine_addresses(self, shape: Shape) -> dict[str, int]:
        planes, rows = cache_planes(self._engine.spec), self._engine.buckets.max_batch
        row_bytes = cache_bytes(self._engine) // len(planes) // rows
        first = self._first_row(shape)
        cache = {name: self.cache + (n * rows + first) * row_bytes for n, name in enumerate(planes)}
        if shape.kind == "decode":
            inputs = {"tokens": self.tokens, "positions": self.positions}
        else:
            inputs = {name: self._in_chunk(name) for name in ("tokens", "positions", "last")}
        return self.named | cache | inputs

    def sampler_addresses(self, shape: Shape) -> tuple[int, ...]:
        """The arguments of the `sample` kernel."""
        first = self._first_row(shape)
        return (
            self.named["logits"],
            self._scores,
            self.samplers + first * self.sampler.itemsize,
            self._exchanges,
            self.positions if shape.kind == "decode" else self._in_chunk("fed"),
            self.tokens + first * INDEX,
            self.positions + first * INDEX,
            self.control,
            self.draw_ring.ctypes.data,
        )

    def _first_row(self, shape: Shape) -> int:
        return 0 if shape.kind == "decode" else self._engine.buckets.max_batch - 1

    def _in_chunk(self, name: str) -> int:
        return self.chunk + offset(CHUNK, name)


def offset(record: np.dtype[np.void], field: str) -> int:
    assert record.fields
    return int(record.fields[field][1])
