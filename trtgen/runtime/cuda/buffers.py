"""What the rows and their sampler keep in memory. It is allocated once and never moves."""

import numpy as np

from trtgen.graph.shapes import PROMPT_CHUNKS, Buckets, Shape
from trtgen.runtime.cuda.driver import Gpu
from trtgen.runtime.cuda.kernels import Source
from trtgen.runtime.options import MAX_LOGPROBS
from trtgen.runtime.sampling import sampler_dtype

RING = 16  # steps whose results the host can hold
THREADS, PARTS, BINS = 1024, 16, 256
EXCHANGE_BYTES = 8 * (2 * PARTS * BINS + 1)
INDEX = 8  # bytes in a token or a position

# A prompt chunk travels in one copy. TensorRT wants each of its inputs at a multiple of 256 bytes.
CHUNK = np.dtype(
    {
        "names": ["positions", "fed", "last", "length", "tokens"],
        "formats": ["i8", "i8", "i8", "i8", ("i8", max(PROMPT_CHUNKS))],
        "offsets": [0, 8, 256, 512, 768],
    }
)
DRAW = np.dtype(
    [
        ("nanoseconds", "u8"),
        ("token", "i4"),
        ("logprob", "f4"),
        ("top_tokens", "i4", (MAX_LOGPROBS,)),
        ("top_logprobs", "f4", (MAX_LOGPROBS,)),
    ]
)


def sampler_source(buckets: Buckets, vocabulary: int) -> Source:
    constants = {
        "VOCABULARY": vocabulary,
        "MAX_BATCH": buckets.max_batch,
        "MAX_CONTEXT": buckets.max_context,
        "SAMPLER_BYTES": sampler_dtype(vocabulary).itemsize,
        "DRAW_BYTES": DRAW.itemsize,
        "EXCHANGE_BYTES": EXCHANGE_BYTES,
        "MAX_LOGPROBS": MAX_LOGPROBS,
        "RING": RING,
        "THREADS": THREADS,
        "PARTS": PARTS,
        "BINS": BINS,
    }
    return Source(("team.cuh", "sample.cu"), constants)


class Buffers:
    def __init__(self, gpu: Gpu, buckets: Buckets, vocabulary: int) -> None:
        self._buckets, rows = buckets, buckets.max_batch
        self.sampler = sampler_dtype(vocabulary)

        self.tokens = gpu.zeros(rows * INDEX)
        self.positions = gpu.zeros(rows * INDEX)
        self.samplers = gpu.zeros(rows * self.sampler.itemsize)
        self.chunk = gpu.zeros(CHUNK.itemsize)
        self.control = gpu.zeros(3 * 4)
        self._scores = gpu.zeros(rows * vocabulary * 4)
        self._exchanges = gpu.zeros(rows * EXCHANGE_BYTES)

        # On the host, each step in flight has its own place for what it takes and gives.
        self.chunk_ring = gpu.pinned(RING, CHUNK)
        self.sampler_ring = gpu.pinned(RING, self.sampler)
        self.draw_ring = gpu.pinned(RING * rows, DRAW).reshape(RING, rows)

    def network_inputs(self, shape: Shape) -> dict[str, int]:
        if shape.kind == "decode":
            return {"tokens": self.tokens, "positions": self.positions}
        return {name: self._in_chunk(name) for name in ("tokens", "positions", "last", "length")}

    def sampler_arguments(self, shape: Shape, logits: int) -> tuple[int, ...]:
        first = self._buckets.first_row(shape)
        return (
            logits,
            self._scores,
            self.samplers + first * self.sampler.itemsize,
            self._exchanges,
            self.positions if shape.kind == "decode" else self._in_chunk("fed"),
            self.tokens + first * INDEX,
            self.positions + first * INDEX,
            self.control,
            self.draw_ring.ctypes.data,
        )

    def _in_chunk(self, name: str) -> int:
        return self.chunk + offset(CHUNK, name)


def offset(record: np.dtype[np.void], field: str) -> int:
    assert record.fields
    return int(record.fields[field][1])
