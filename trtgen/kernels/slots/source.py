"""The CUDA sources of the slots' kernels, and the records that the host writes for them."""

import struct
from pathlib import Path

from trtgen.kernels.compile import CudaSource
from trtgen.kernels.sampling.sampler import GREEDY, REJECTED
from trtgen.kernels.sampling.source import SHARED_FILES, SLOT_CONSTANTS, SLOT_FILE, choose_constants
from trtgen.kernels.slots.reference import LONGEST_MATCH, SHORTEST_MATCH
from trtgen.kernels.span import BLOCK_SIZE, MAX_DRAFTS

PREPARE_THREADS = 512
MAX_INPUTS = 32  # The most named inputs that a step can have.

# These match the structs in speculation.cu.
SPAN_RECORD = struct.Struct("<7i")
PROPOSAL_RECORD = struct.Struct(f"<3i{len(GREEDY.packed)}s")
PUBLISHED_DRAFTS = struct.Struct(f"<{1 + MAX_DRAFTS}i")

PREPARE_SOURCE = CudaSource(
    files=(SLOT_FILE, Path(__file__).with_name("prepare.cu")),
    constants={"THREADS": PREPARE_THREADS, "MAX_INPUTS": MAX_INPUTS, **SLOT_CONSTANTS},
)


def speculation_source(target_vocabulary: int, drafter_vocabulary: int) -> CudaSource:
    """Return the source of the kernels that accept and propose drafts.

    Two models with one tokenizer may pad their vocabularies differently.
    """
    constants = choose_constants(min(target_vocabulary, drafter_vocabulary)) | {
        "TARGET_VOCABULARY": target_vocabulary,
        "LOGITS_WIDTH": drafter_vocabulary,
        "SPAN_BYTES": SPAN_RECORD.size,
        "PROPOSAL_BYTES": PROPOSAL_RECORD.size,
        "BLOCK_SIZE": BLOCK_SIZE,
        "REJECTED": REJECTED,
        "SHORTEST_MATCH": SHORTEST_MATCH,
        "LONGEST_MATCH": LONGEST_MATCH,
    }
    return CudaSource((*SHARED_FILES, Path(__file__).with_name("speculation.cu")), constants)
