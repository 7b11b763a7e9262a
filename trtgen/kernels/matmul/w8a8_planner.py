"""The two launches of a W8A8 matmul: quantizing its input, and multiplying."""

import math
from typing import NamedTuple

from trtgen.graph.builder import DType
from trtgen.graph.calls import Call, Matmul
from trtgen.kernels.compile import Arguments, Launch, Target, TritonKernel, power_of_two
from trtgen.kernels.matmul.parameters import (
    STEP_INPUTS,
    matmul_constants,
    matmul_types,
    scratch_buffers,
    scratch_bytes,
)
from trtgen.kernels.matmul.tiling import max_m_tiles, moe_block_m, word_layout

MODULE = f"{__package__}.w8a8"
FIRST_WITH_FP8 = 89  # The compute capability of Ada.


class W8A8Tiling(NamedTuple):
    block_n: int  # The output features of a tile.
    block_m: int  # The tokens of a tile.
    block_k: int  # The most bytes of a row that one iteration of the loop over K takes.
    num_warps: int
    num_stages: int


# With more such tiles than SMs, it pays to give up stages so that two programs share an SM.
ONE_PER_SM = W8A8Tiling(block_n=128, block_m=128, block_k=128, num_warps=8, num_stages=5)
TWO_PER_SM = ONE_PER_SM._replace(num_stages=3)
# These go from the largest down. Each takes most of the shared memory of a Hopper SM.
TILINGS = (
    W8A8Tiling(block_n=128, block_m=256, block_k=128, num_warps=8, num_stages=4),
    ONE_PER_SM,
    W8A8Tiling(block_n=64, block_m=128, block_k=256, num_warps=4, num_stages=4),
    W8A8Tiling(block_n=64, block_m=64, block_k=256, num_warps=4, num_stages=6),
)
MIN_TILES_PER_SM = 0.7  # With fewer tiles than this, the next smaller tiling was faster.


def runs_as_w8a8(matmul: Matmul, target: Target) -> bool:
    """Every GPU that we support has int8 tensor cores, but Ampere has none for FP8."""
    if not (matmul.quantizes_input and matmul.packing):
        return False
    return matmul.packing.kind != "e4m3" or target.capability >= FIRST_WITH_FP8


def choose_w8a8_tiling(matmul: Matmul, num_tokens: int, dtype: DType, target: Target) -> W8A8Tiling:
    """Take the largest tile that still gives the GPU enough programs."""
    assert matmul.packing
    if matmul.experts:
        block_m = moe_block_m(matmul.experts, num_tokens, dtype, target)
        # A scale for each group needs a second accumulator, and a larger tile would spill.
        block_n = 64 if matmul.packing.group and block_m > 64 else 128
        return TWO_PER_SM._replace(block_n=block_n, block_m=block_m)
    has_room = target.shared_bytes > 200 * 2**10 and not target.has_tensor_memory
    # In int8, the largest tile is slower than the next.
    max_block_m = 256 if has_room and matmul.packing.kind == "e4m3" else 128
    for tiling in TILINGS:
        num_tiles = num_tokens // tiling.block_m * math.ceil(matmul.out_features / tiling.block_n)
        tiles_per_sm = num_tiles / target.multiprocessors
        fits = tiling.block_m <= max_block_m and num_tokens % tiling.block_m == 0
        if fits and tiles_per_sm >= MIN_TILES_PER_SM:
            return TWO_PER_SM if tiling == ONE_PER_SM and tiles_per_sm > 1 else tiling
    return TILINGS[-1]


def w8a8_launches(call: Call, num_tokens: int, dtype: DType, tiling: W8A8Tiling) -> list[Launch]:
    matmul = call.operation
    assert isinstance(matmul, Matmul) and matmul.packing
    _, words_per_row = word_layout(matmul)
    group_size = matmul.packing.group
    rows_per_token = 1
    if matmul.experts and matmul.applies_routing_weights:
        rows_per_token = matmul.experts.chosen
    types = matmul_types(matmul, dtype) | {"x_codes": "*u8", "x_scales": "*fp32"}
    half_row = max(power_of_two(words_per_row), group_size)
    # A loop iteration takes bytes of a row, or with a scale for each group the words of one group.
    block_k = math.gcd(tiling.block_k, 2 * words_per_row)
    if group_size:
        block_k = math.gcd(group_size, words_per_row)
    constants = matmul_constants(matmul) | {
        "BLOCK": half_row,
        "ROWS_PER_TOKEN": rows_per_token,
        "BLOCK_N": tiling.block_n,
        "BLOCK_M": tiling.block_m,
        "BLOCK_K": block_k,
    }

    num_rows = num_tokens * rows_per_token
    num_m_tiles = max_m_tiles(matmul.experts, num_tokens, tiling.block_m)
    # A dense matmul loads whole tiles, padding included.
    num_scratch_rows = num_rows if matmul.experts else num_m_tiles * tiling.block_m
    scratch_words = {
        "x_codes": num_scratch_rows * words_per_row // 2,
        "x_scales": num_scratch_rows * matmul.packing.groups_per_row(matmul.in_features),
    }
    arguments: Arguments = {
        **call.tensors,
        **STEP_INPUTS,
        **scratch_buffers(scratch_words),
        "max_m_tiles": num_m_tiles,
    }
    if matmul.experts:
        arguments |= scratch_buffers(["expert_rows", "tiles"])  # The routing kernel fills these.

    quantize_constants = "K KIND WORDS_PER_ROW BLOCK GROUP_SIZE GROUPS_PER_ROW ROWS_PER_TOKEN"
    quantize = TritonKernel(
        module=MODULE,
        function="quantize_per_group" if group_size else "quantize_per_token",
        types=types,
        # With only the constants that it uses, all buckets share one binary.
        constants={name: constants[name] for name in quantize_constants.split()},
        num_warps=max(1, min(16, half_row // 512)),
        num_stages=1,
    )
    multiply = TritonKernel(
        MODULE, "w8a8_matmul", types, constants, tiling.num_warps, tiling.num_stages
    )
    num_tiles = num_m_tiles * math.ceil(matmul.out_features / tiling.block_n)
    return [
        Launch(quantize, num_rows, arguments, scratch_bytes(scratch_words)),
        Launch(multiply, num_tiles, arguments),
    ]
