"""What the rows and their sampler keep in memory. It is allocated once and never moves."""

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import DRAFT_CHUNK, PROMPT_CHUNKS, SPECULATING_ROWS, Buckets
from trtgen.runtime.cuda.driver import Gpu
from trtgen.runtime.cuda.kernels import Source
from trtgen.runtime.prospects import LONGEST_MATCH
from trtgen.runtime.sampling import Draw, sampler_dtype
from trtgen.sampling_params import MAX_LOGPROBS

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
REJECTED = -2  # in place of the token after a row's last draw
# The inputs of a speculative step's graphs: `struct Trial` in speculate.cu.
TRIAL_FIELDS = ("tokens", "positions", "drawn", "draft_tokens", "draft_positions", "draft_last")
TRIAL = np.dtype([(name, "i8", (SPECULATING_ROWS * DRAFT_CHUNK,)) for name in TRIAL_FIELDS])


def most_draws(buckets: Buckets) -> int:
    return max(shape.outputs for shape in (*buckets.decodes, *buckets.trials))


def sampler_source(buckets: Buckets, vocabulary: int) -> Source:
    sampler = sampler_dtype(vocabulary, buckets)
    constants = {
        "VOCABULARY": vocabulary,
        "MOST_DRAWS": most_draws(buckets),
        "MAX_CONTEXT": buckets.max_context,
        "SAMPLER_BYTES": sampler.itemsize,
        "HISTORY": sampler["history"].shape[0],
        "DRAW_BYTES": DRAW.itemsize,
        "EXCHANGE_BYTES": EXCHANGE_BYTES,
        "MAX_LOGPROBS": MAX_LOGPROBS,
        "RING": RING,
        "THREADS": THREADS,
        "PARTS": PARTS,
        "BINS": BINS,
    }
    files = "team.cuh", "choose.cuh", "sample.cu"
    if not buckets.proposals:
        return Source(files, constants)
    constants |= {
        "CAPACITY": buckets.capacity,
        "PROPOSALS": buckets.proposals,
        "LONGEST_MATCH": LONGEST_MATCH,
        "DRAFT_CHUNK": DRAFT_CHUNK,
        "TRIAL_ITEMS": TRIAL["tokens"].shape[0],
        "REJECTED": REJECTED,
    }
    return Source((*files, "speculate.cu"), constants)


class Buffers:
    def __init__(self, gpu: Gpu, buckets: Buckets, vocabulary: int) -> None:
        rows, draws = buckets.max_batch, most_draws(buckets)
        self.sampler = sampler_dtype(vocabulary, buckets)

        self.tokens = gpu.zeros(rows * INDEX)
        self.positions = gpu.zeros(rows * INDEX)
        self.samplers = gpu.zeros(rows * self.sampler.itemsize)
        self.chunk = gpu.zeros(CHUNK.itemsize)
        self.control = gpu.zeros(3 * 4)
        self.trial = gpu.zeros(TRIAL.itemsize)
        self.scores = gpu.zeros(draws * vocabulary * 4)
        self.exchanges = gpu.zeros(draws * EXCHANGE_BYTES)

        # On the host, each step in flight has its own place for what it takes and gives.
        self.chunk_ring = gpu.pinned(RING, CHUNK)
        self.sampler_ring = gpu.pinned(RING, self.sampler)
        self.draw_ring = gpu.pinned(RING * draws, DRAW).reshape(RING, draws)


def read_draws(records: NDArray[np.void], width: int, logprobs: list[int]) -> list[list[Draw]]:
    """Each row has `width` records, and its own option `logprobs`."""
    count = len(logprobs) * width
    tokens, times = records["token"][:count].tolist(), records["nanoseconds"][:count].tolist()
    rows = []
    for first, best in zip(range(0, count, width), logprobs, strict=True):
        draws, seconds = [], times[first] % 2**52 * 1e-9
        for at in range(first, first + width):
            if tokens[at] == REJECTED:
                break
            draw = Draw(tokens[at], seconds)
            draws.append(draw if best < 0 else _with_logprobs(draw, records[at], best))
        rows.append(draws)
    return rows


def _with_logprobs(draw: Draw, record: np.void, count: int) -> Draw:
    best = zip(record["top_tokens"][:count].tolist(), record["top_logprobs"].tolist(), strict=False)
    return draw._replace(logprob=float(record["logprob"]), top_logprobs=dict(best))


def offset(record: np.dtype[np.void], field: str) -> int:
    assert record.fields
    return int(record.fields[field][1])
