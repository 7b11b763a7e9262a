"""The CUDA source of the sampler, and the records that it reads and writes."""

import struct
from pathlib import Path

from trtgen.kernels.compile import CudaSource
from trtgen.kernels.sampling.sampler import GREEDY, mask_words
from trtgen.kernels.span import MAX_DRAFTS
from trtgen.sampling_params import MAX_LOGPROBS

THREADS = 1024
MAX_TEAM_BLOCKS = 16  # The most thread blocks that share a row of logits.
BINS = 256
EXCHANGE_BYTES = 8 * (2 * MAX_TEAM_BLOCKS * BINS + 1)
SLOT_BYTES = 4 * (3 + MAX_DRAFTS)

# This is `struct Row` in choose.cuh. The indices below count its 32-bit words.
ROW = struct.Struct(f"<7i{len(GREEDY.packed)}s")
ROW_POSITION = 0
ROW_RESULT = 1
ROW_TARGET = 6

# This is `struct Sample` in choose.cuh, by how many of the best tokens are read.
SAMPLE_WITH_TOP = [
    struct.Struct(f"<Qif{n}i{4 * (MAX_LOGPROBS - n)}x{n}f") for n in range(MAX_LOGPROBS + 1)
]
SAMPLE = SAMPLE_WITH_TOP[MAX_LOGPROBS]
SAMPLE_TIME_AND_TOKEN = struct.Struct(f"<Qi{SAMPLE.size - 12}x")

FOLDER = Path(__file__).parent
SLOT_FILE = FOLDER.parent / "slots" / "slot.cuh"
SLOT_CONSTANTS = {"MAX_DRAFTS": MAX_DRAFTS, "SLOT_BYTES": SLOT_BYTES}
SHARED_FILES = SLOT_FILE, FOLDER / "team.cuh", FOLDER / "choose.cuh"


def choose_constants(vocabulary: int) -> dict[str, int]:
    """Return the constants that SHARED_FILES need."""
    return SLOT_CONSTANTS | {
        "VOCABULARY": vocabulary,
        "MAX_LOGPROBS": MAX_LOGPROBS,
        "THREADS": THREADS,
        "MAX_TEAM_BLOCKS": MAX_TEAM_BLOCKS,
        "BINS": BINS,
    }


def sampling_source(vocabulary: int) -> CudaSource:
    constants = choose_constants(vocabulary) | {
        "MASK_WORDS": mask_words(vocabulary),
        "ROW_BYTES": ROW.size,
        "SAMPLE_BYTES": SAMPLE.size,
        "EXCHANGE_BYTES": EXCHANGE_BYTES,
    }
    return CudaSource((*SHARED_FILES, FOLDER / "sample.cu"), constants)
