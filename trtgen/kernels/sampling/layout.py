"""The records that the sampling kernels read and write, and the source with their sizes."""

import struct
from pathlib import Path

from trtgen.kernels.compile import CudaSource
from trtgen.kernels.sampling.sampler import GREEDY, mask_words
from trtgen.sampling_params import MAX_LOGPROBS

THREADS, PARTS, BINS = 1024, 16, 256
EXCHANGE_BYTES = 8 * (2 * PARTS * BINS + 1)

ROW = struct.Struct(f"<7i{len(GREEDY.packed)}s")
ROW_COUNTERS = [0, 1, 3, 4]  # its words that go up by one from each sample of a span to the next
ROW_TARGET = 6
SAMPLE_WITH = [  # by how many of the best tokens are read
    struct.Struct(f"<Qif{n}i{4 * (MAX_LOGPROBS - n)}x{n}f") for n in range(MAX_LOGPROBS + 1)
]
SAMPLE = SAMPLE_WITH[MAX_LOGPROBS]
SAMPLE_START = struct.Struct(f"<Qi{SAMPLE.size - 12}x")  # only the time and the token


def sampling_source(vocabulary: int) -> CudaSource:
    files = (Path(__file__).with_name(name) for name in ("team.cuh", "choose.cuh", "sample.cu"))
    constants = {
        "VOCABULARY": vocabulary,
        "MASK_WORDS": mask_words(vocabulary),
        "ROW_BYTES": ROW.size,
        "SAMPLE_BYTES": SAMPLE.size,
        "EXCHANGE_BYTES": EXCHANGE_BYTES,
        "MAX_LOGPROBS": MAX_LOGPROBS,
        "THREADS": THREADS,
        "PARTS": PARTS,
        "BINS": BINS,
    }
    return CudaSource(tuple(files), constants)
