"""The Triton kernel for quantized matmuls and for the MoE matmul (a grouped GEMM).

It computes `out = x @ weight.T`, where `x` is [M, K] and `weight` is [N, K]. In an MoE matmul,
`weight` has one such matrix for each expert, and moe_routing.py says which rows go to which expert.

A program computes one tile of BLOCK_M rows and BLOCK_N output features, over one of SPLIT_K ranges
of K. The tile is held transposed: the weights are the left operand of `tl.dot`, because the tensor
cores can take that operand from registers, where it was dequantized.
"""

import triton
import triton.language as tl

from trtgen.kernels.matmul.dequantize import apply_scales, decode
from trtgen.kernels.matmul.moe_routing import load_tile
from trtgen.kernels.matmul.nvfp4 import sum_for_one_token, sum_for_tokens
from trtgen.kernels.prefetch import prefetch_weights


@triton.jit
def quantized_moe_matmul(
    x, out, weight, scales, zeros, bias, routing_weights, num_tokens_ptr, expert_rows, tiles,
    partial_sums, num_finished, max_m_tiles, tensor_scales, prefetch_bytes, matrices_end,
    N: tl.constexpr, K: tl.constexpr, BIAS_SCALE: tl.constexpr,
    # The weight's format. ZERO_POINT is -1 if `zeros` has one for each group.
    KIND: tl.constexpr, CODES_PER_WORD: tl.constexpr, WORDS_PER_ROW: tl.constexpr,
    GROUP_SIZE: tl.constexpr, GROUPS_PER_ROW: tl.constexpr, ZERO_POINT: tl.constexpr,
    # In the experts' first matmul, a token's one row of `x` gives top-k rows of `out`.
    IS_MOE: tl.constexpr, OUTPUTS_PER_INPUT: tl.constexpr, APPLY_ROUTING_WEIGHTS: tl.constexpr,
    # `Tiling` in tiling.py explains these, and `TritonKernel` explains EARLY.
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_WORDS: tl.constexpr, SPLIT_K: tl.constexpr,
    SCALE_AFTER_DOT: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    NUM_STEPS: tl.constexpr = (WORDS_PER_ROW + BLOCK_WORDS - 1) // BLOCK_WORDS
    WORDS_PER_SPLIT: tl.constexpr = (NUM_STEPS + SPLIT_K - 1) // SPLIT_K * BLOCK_WORDS
    tile = tl.program_id(0) // SPLIT_K
    split = tl.program_id(0) % SPLIT_K
    m_tile = tile % max_m_tiles
    m_offsets = tl.arange(0, BLOCK_M)
    num_tokens = tl.load(num_tokens_ptr)

    # Find the tile's rows. The grid suits the largest step, so some programs have none.
    if IS_MOE:
        if EARLY:  # The routing kernel may be the one that is still running.
            tl.extra.cuda.gdc_wait()
        expert, start, num_rows = load_tile(tiles, m_tile, num_tokens)
    else:
        expert = 0
        num_rows = num_tokens - m_tile * BLOCK_M
    m_mask = m_offsets < num_rows
    features = tile // max_m_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = m_tile * BLOCK_M + m_offsets
    if IS_MOE:
        rows = tl.load(expert_rows + start + m_offsets, m_mask, 0)
    weight_rows = expert * N + (features if N % BLOCK_N == 0 else tl.minimum(features, N - 1))
    first_word = split * WORDS_PER_SPLIT

    if EARLY and not IS_MOE:
        if GROUP_SIZE:  # The loop waits for each scale, so fetch them while the kernel before runs.
            _prefetch_lines(scales + weight_rows * GROUPS_PER_ROW)
        tl.extra.cuda.gdc_wait()

    if num_rows > 0:
        k_offsets = tl.arange(0, BLOCK_WORDS)
        word_ptrs = weight + weight_rows[:, None].to(tl.int64) * WORDS_PER_ROW + k_offsets[None, :]
        x_ptrs = x + (rows // OUTPUTS_PER_INPUT)[None, :] * K + k_offsets[:, None]
        accumulator = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        end_word = tl.minimum((split + 1) * WORDS_PER_SPLIT, WORDS_PER_ROW)
        if KIND == "nvfp4":
            scale_rows = scales + weight_rows * GROUPS_PER_ROW
            if SCALE_AFTER_DOT:
                row = tl.max(rows) // OUTPUTS_PER_INPUT if IS_MOE else 0
                accumulator = sum_for_one_token(
                    word_ptrs, scale_rows, x + row * K, first_word, end_word,
                    K, WORDS_PER_ROW, BLOCK_N, BLOCK_WORDS,
                )  # fmt: skip
            else:
                accumulator = sum_for_tokens(
                    word_ptrs, scale_rows, x_ptrs, m_mask, first_word, end_word,
                    K, WORDS_PER_ROW, BLOCK_N, BLOCK_WORDS,
                )  # fmt: skip
            accumulator *= tl.load(tensor_scales + weight_rows)[:, None]
        else:
            for word in range(first_word, end_word, BLOCK_WORDS):
                if WORDS_PER_ROW % BLOCK_WORDS == 0:
                    words = tl.load(word_ptrs + word)
                else:
                    words = tl.load(
                        word_ptrs + word, (word + k_offsets < WORDS_PER_ROW)[None, :], 0
                    )
                group_scales, zero_points = _load_scales_and_zeros(
                    scales, zeros, weight_rows, word,
                    CODES_PER_WORD, WORDS_PER_ROW, GROUP_SIZE, GROUPS_PER_ROW, ZERO_POINT,
                )  # fmt: skip

                # Code number `index` of word `w` belongs to column `index * WORDS_PER_ROW + w`.
                for index in tl.static_range(CODES_PER_WORD):
                    mask = m_mask[None, :]
                    if CODES_PER_WORD * WORDS_PER_ROW > K or WORDS_PER_ROW % BLOCK_WORDS:
                        in_row = word + k_offsets < min(WORDS_PER_ROW, K - index * WORDS_PER_ROW)
                        mask &= in_row[:, None]
                    inputs = tl.load(x_ptrs + index * WORDS_PER_ROW + word, mask, 0.0)
                    values = decode(words, zero_points[index], index, KIND, DTYPE)
                    if GROUP_SIZE and SCALE_AFTER_DOT:
                        sums = tl.dot(values.to(DTYPE), inputs, input_precision="ieee")
                        accumulator += sums * group_scales[index].to(tl.float32)
                    else:
                        if GROUP_SIZE:
                            values = apply_scales(values, group_scales[index], DTYPE)
                        values = values.to(DTYPE)
                        accumulator = tl.dot(values, inputs, accumulator, input_precision="ieee")

        if EARLY and not IS_MOE:
            next_matrix = weight + N * WORDS_PER_ROW
            program = tl.program_id(0)
            prefetch_weights(next_matrix, prefetch_bytes, matrices_end, program, tl.num_programs(0))

        # With split-K, the last program of a tile to finish adds up the partial sums. It adds them
        # in a fixed order, so that results repeat to the bit.
        TILE_SIZE: tl.constexpr = BLOCK_M * BLOCK_N
        is_last = True
        if SPLIT_K > 1:
            partial_ptrs = partial_sums + (tile * SPLIT_K * BLOCK_M + m_offsets[None, :]) * BLOCK_N
            partial_ptrs += tl.arange(0, BLOCK_N)[:, None]
            tl.store(partial_ptrs + split * TILE_SIZE, accumulator, m_mask[None, :])
            tl.debug_barrier()
            is_last = tl.atomic_add(num_finished + tile, 1) == SPLIT_K - 1
        if is_last:
            if SPLIT_K > 1:
                tl.store(num_finished + tile, 0)
                accumulator = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
                for other in tl.static_range(SPLIT_K):
                    pointers = partial_ptrs + other * TILE_SIZE
                    accumulator += tl.load(pointers, m_mask[None, :], 0, cache_modifier=".cg")
            if KIND != "plain" and GROUP_SIZE == 0:
                row_scales = tl.load(scales + weight_rows)[:, None]
                accumulator *= row_scales * (2.0**24 if KIND == "int8" else 1.0)  # See `decode`.
            if BIAS_SCALE != 0:
                accumulator += tl.load(bias + weight_rows)[:, None].to(tl.float32) * BIAS_SCALE
            if APPLY_ROUTING_WEIGHTS:
                accumulator *= tl.load(routing_weights + rows, m_mask, 0.0)[None, :]
            out_mask = m_mask[None, :] & (features < N)[:, None]
            tl.store(out + rows[None, :] * N + features[:, None], accumulator.to(DTYPE), out_mask)


@triton.jit
def _load_scales_and_zeros(
    scales, zeros, weight_rows, word, CODES_PER_WORD: tl.constexpr, WORDS_PER_ROW: tl.constexpr,
    GROUP_SIZE: tl.constexpr, GROUPS_PER_ROW: tl.constexpr, ZERO_POINT: tl.constexpr,
):  # fmt: skip
    """Load a column of scales and one of zero points for each code of the words from `word` on.

    All these loads come before the first `tl.dot`, so that they overlap.
    """
    group_scales = ()
    zero_points = ()
    for index in tl.static_range(CODES_PER_WORD):
        groups = weight_rows * GROUPS_PER_ROW
        # With the constant part kept apart, the codes share one address if their groups line up.
        offset = index * WORDS_PER_ROW // GROUP_SIZE if GROUP_SIZE else 0
        if GROUP_SIZE:
            groups += (word + index * WORDS_PER_ROW % GROUP_SIZE) // GROUP_SIZE
        group_scales += (tl.load(scales + groups + offset)[:, None] if GROUP_SIZE else 1,)
        if ZERO_POINT < 0:
            zero_points += (tl.load(zeros + groups + offset)[:, None],)
        else:
            zero_points += (ZERO_POINT,)
    return group_scales, zero_points


@triton.jit
def _prefetch_lines(addresses):
    CODE: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(CODE, "=r,l", [addresses], tl.int32, is_pure=False, pack=1)
