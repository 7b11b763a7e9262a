"""Choosing the matmul kernel's tile sizes for a shape, a number of tokens and a GPU.

The rules come from timing the shapes of Llama-3-8B, Qwen3-30B-A3B and gpt-oss-20b on Hopper.
"""

import math
from typing import NamedTuple

from trtgen.graph.builder import DType
from trtgen.graph.calls import Matmul
from trtgen.graph.packing import NVFP4
from trtgen.kernels.compile import HOPPER, TMEM_COLUMNS, Target, power_of_two
from trtgen.models.config import Experts

LARGE_MATRIX = 2**25  # This counts weights.
MAX_SPLIT_K = 4
MAX_CODES_PER_WORD = 4


class Tiling(NamedTuple):
    block_n: int  # The output features of a tile.
    block_m: int  # The tokens of a tile.
    block_words: int  # The words of a weight's row that one iteration of the loop over K takes.
    split_k: int
    # Multiply a group's sum by its scale, and not each weight. That is less work for few tokens.
    scale_after_dot: bool
    num_warps: int
    num_stages: int
    max_registers: int | None
    allow_wgmma: bool


def choose_tiling(matmul: Matmul, num_tokens: int, dtype: DType, target: Target) -> Tiling:
    codes_per_word, words_per_row = word_layout(matmul)
    group_size = matmul.packing.group if matmul.packing else 0
    block_m = _block_m(matmul, num_tokens, dtype, target)
    num_m_tiles = max_m_tiles(matmul.experts, num_tokens, block_m)

    has_many_tiles = num_m_tiles * matmul.out_features > 512 * target.multiprocessors
    is_large = matmul.out_features * matmul.in_features > LARGE_MATRIX
    fills_gpu = num_m_tiles * math.ceil(matmul.out_features / 128) > 0.9 * target.multiprocessors
    # The matmul is bound by loading the weights, so many small programs do that at once.
    if block_m <= 16:
        block_n = 128 if has_many_tiles else 64
        block_words = 128
        num_stages = 4 if codes_per_word == 2 and block_m == 16 else 3
    elif block_m <= 64 and not has_many_tiles and not is_large:
        block_n = 64
        block_words = 64
        num_stages = 5 if codes_per_word == 2 else 3
    else:
        block_n = 128
        block_words = (256 if block_m <= 64 else 128) // max(codes_per_word, 2)
        if not matmul.experts and not fills_gpu:  # A program then has its SM's memories to itself.
            block_words = max(block_words, 64)
        num_stages = 3
    if dtype.itemsize == 4:
        block_words = min(block_words, 32)
    scale_after_dot = block_m <= 16
    if matmul.packing == NVFP4:  # An iteration takes several groups. See nvfp4.py.
        scale_after_dot = num_tokens == 1 and block_words == block_m * group_size
    elif group_size:  # One iteration of the loop must stay within one group.
        block_words = math.gcd(block_words, group_size, words_per_row)
    has_small_groups = matmul.experts is not None and 0 < group_size <= 32  # MXFP4 has such groups.
    if has_small_groups and block_m == 128:  # Fewer stages leave the scales more of the L1 cache.
        num_stages = 2

    num_tiles = math.ceil(matmul.out_features / block_n) * num_m_tiles
    if block_n == 64:
        programs_per_sm = 3 if has_small_groups else 2
    else:
        programs_per_sm = 2 if codes_per_word == 4 and fills_gpu else 1
    splits_to_fill_gpu = target.multiprocessors * programs_per_sm // num_tiles
    splits_of_two_turns = words_per_row // block_words // 2
    split_k = max(1, min(MAX_SPLIT_K, splits_to_fill_gpu, splits_of_two_turns))
    shares_sm = fills_gpu and split_k == 1

    return Tiling(
        block_n=block_n,
        block_m=block_m,
        block_words=block_words,
        split_k=split_k,
        scale_after_dot=scale_after_dot,
        num_warps=block_n // 16,
        num_stages=num_stages,
        max_registers=_max_registers(matmul, block_m, target) if shares_sm else None,
        allow_wgmma=block_m > 8,  # Tiles of 8 tokens are faster without it.
    )


def word_layout(matmul: Matmul) -> tuple[int, int]:
    """Return the codes in a word and the words in a row. A plain weight counts as one word."""
    if matmul.packing is None:
        return 1, matmul.in_features
    return matmul.packing.codes_per_word, matmul.packing.words_per_row(matmul.in_features)


def moe_block_m(experts: Experts, num_tokens: int, dtype: DType, target: Target) -> int:
    """Choose the tile's tokens for the routing kernel and the MoE matmuls, which must agree.

    A tile holds somewhat more than an expert's average number of tokens.
    """
    average = num_tokens * experts.chosen / experts.count
    wanted = min(num_tokens, max(16, math.ceil(1.5 * average)))
    return min(_fitted_block_m(wanted, dtype), _max_block_m(MAX_CODES_PER_WORD, target))


def max_m_tiles(experts: Experts | None, num_tokens: int, block_m: int) -> int:
    """Return the most tiles along M that any routing of `num_tokens` tokens can give."""
    tiles_for_all_tokens = math.ceil(num_tokens / block_m)
    if not experts:
        return tiles_for_all_tokens
    num_rows = num_tokens * experts.chosen
    num_active = min(num_rows, experts.count)
    # An expert's first row opens a tile, and each further tile takes `block_m` more rows.
    return min(num_active + (num_rows - num_active) // block_m, num_active * tiles_for_all_tokens)


def _block_m(matmul: Matmul, num_tokens: int, dtype: DType, target: Target) -> int:
    if matmul.experts:
        return moe_block_m(matmul.experts, num_tokens, dtype, target)
    codes_per_word, _ = word_layout(matmul)
    block_m = _fitted_block_m(num_tokens, dtype)
    # An 8-bit matmul is faster with 256 tokens, if such tiles still fill half of the GPU.
    num_wide_tiles = num_tokens // 256 * matmul.out_features // 128
    wide_tiles_pay = num_tokens % 256 == 0 and num_wide_tiles > target.multiprocessors // 2
    wide_tiles_fit = target.shared_bytes > 200 * 2**10
    if block_m == 128 and codes_per_word == 2 and wide_tiles_pay and wide_tiles_fit:
        block_m = 256
    # With few tiles, a 4-bit matmul gains more from smaller tiles than from split-K.
    num_tiles = math.ceil(num_tokens / 128) * matmul.out_features // 128
    if block_m == 128 and _is_4_bit(matmul) and num_tiles < target.multiprocessors // 2:
        block_m = 64
    return min(block_m, _max_block_m(codes_per_word, target))


def _fitted_block_m(num_tokens: int, dtype: DType) -> int:
    largest = 32 if dtype.itemsize == 4 else 128
    return max(8, min(power_of_two(num_tokens), largest))


def _max_block_m(codes_per_word: int, target: Target) -> int:
    """Limit the tile to what the GPU's tensor memory holds, if it has any.

    Triton 3.6 to 3.8 give each code of a word its own accumulator there, with a column for each
    token. The dequantized weights need the other half of the columns.
    """
    return TMEM_COLUMNS // 2 // codes_per_word if target.has_tensor_memory else 256


def _max_registers(matmul: Matmul, block_m: int, target: Target) -> int | None:
    """Keep a large 4-bit tile within the 128 registers that let two programs share a Hopper SM.

    Without a limit, Triton 3.6 uses 128 registers for such a tile, and Triton 3.9 uses 144. With
    split-K the limit would make the kernel spill.
    """
    is_large_tile = block_m == 128 and _is_4_bit(matmul) and not matmul.experts
    return 128 if is_large_tile and target.capability == HOPPER else None


def _is_4_bit(matmul: Matmul) -> bool:
    return matmul.packing is not None and matmul.packing.kind == "uint4"
