"""The matmul kernel's loops over K for NVFP4 weights. graph/nvfp4.py has the layout.

A group of 16 columns is far shorter than a loop iteration, which thus needs a tile of scales.
Both loops return sums that still lack the tensor's scale.
"""

import triton
import triton.language as tl

from trtgen.graph import nvfp4
from trtgen.kernels.matmul.dequantize import shift_mask_or

GROUP = tl.constexpr(nvfp4.GROUP)
NUM_SLICES = tl.constexpr(nvfp4.NUM_SLICES)
SIGN_BITS = tl.constexpr(nvfp4.SIGN_BITS)
MAGNITUDE_BITS = tl.constexpr(nvfp4.MAGNITUDE_BITS)
SCALE_LOWEST_BIT = tl.constexpr(nvfp4.SCALE_LOWEST_BIT)
# The bits of a code, read as an FP16, are 2**-14 of its value, and the scales are stored too large.
CORRECTION = tl.constexpr(2.0**14 / nvfp4.SCALE_FACTOR)
BF16_TO_FP16_BIAS = tl.constexpr(2.0**112)  # Read as a BF16, the bits are this much smaller again.


@triton.jit
def sum_for_tokens(
    word_ptrs, scale_rows, x_ptrs, m_mask, first_word, end_word,
    K: tl.constexpr, WORDS_PER_ROW: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_WORDS: tl.constexpr,
):  # fmt: skip
    """Scale each weight before the dot. A code times a scale has six bits, so that is exact."""
    DTYPE: tl.constexpr = x_ptrs.dtype.element_ty
    accumulator = tl.zeros([BLOCK_N, x_ptrs.shape[1]], tl.float32)
    for word in range(first_word, end_word, BLOCK_WORDS):
        words, scale_words = _load_weights(word_ptrs, scale_rows, word, WORDS_PER_ROW, BLOCK_WORDS)
        for index in tl.static_range(NUM_SLICES):
            inputs = _load_inputs(
                x_ptrs, m_mask[None, :], word, index, K, WORDS_PER_ROW, BLOCK_WORDS
            )
            scales = _decode_scales(scale_words, index)
            if tl.bfloat16 == DTYPE:
                scales = (scales.to(tl.float32) * BF16_TO_FP16_BIAS).to(DTYPE)
            scales = tl.broadcast_to(scales[:, :, None], BLOCK_N, BLOCK_WORDS // GROUP, GROUP)
            values = _decode_codes(words, index, DTYPE) * tl.reshape(scales, BLOCK_N, BLOCK_WORDS)
            accumulator = tl.dot(values.to(DTYPE), inputs, accumulator, input_precision="ieee")
    return accumulator * CORRECTION


@triton.jit
def sum_for_one_token(
    word_ptrs, scale_rows, x_row, first_word, end_word,
    K: tl.constexpr, WORDS_PER_ROW: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_WORDS: tl.constexpr,
):  # fmt: skip
    """Scale each group's sum after the dot, which saves a multiplication for each weight.

    The tensor cores compute eight columns of results, of which one token needs only one. So column
    `j` gets the token's inputs for group `j` of the iteration, and zeros elsewhere, and thereby
    sums that group alone. In the end, every column has the total.
    """
    DTYPE: tl.constexpr = x_row.dtype.element_ty
    NUM_GROUPS: tl.constexpr = BLOCK_WORDS // GROUP
    k_offsets = tl.arange(0, BLOCK_WORDS)[:, None]
    groups = tl.arange(0, NUM_GROUPS)[None, :]
    x_ptrs = tl.broadcast_to(x_row + k_offsets, BLOCK_WORDS, NUM_GROUPS)
    in_group = k_offsets // GROUP == groups
    accumulator = tl.zeros([BLOCK_N, NUM_GROUPS], tl.float32)
    # Without `num_stages` here, Triton would load only the operands of the dots ahead of time.
    for word in tl.range(first_word, end_word, BLOCK_WORDS, num_stages=3):
        words, scale_words = _load_weights(word_ptrs, scale_rows, word, WORDS_PER_ROW, BLOCK_WORDS)
        for index in tl.static_range(NUM_SLICES):
            inputs = _load_inputs(x_ptrs, in_group, word, index, K, WORDS_PER_ROW, BLOCK_WORDS)
            values = _decode_codes(words, index, DTYPE)
            if tl.bfloat16 == DTYPE:  # The products would otherwise be too small for FP32.
                values *= tl.full([], BF16_TO_FP16_BIAS, DTYPE)
            sums = tl.dot(values, inputs)
            accumulator += sums * _decode_scales(scale_words, index).to(tl.float32)
    totals = tl.sum(accumulator, 1, keep_dims=True) * CORRECTION
    return tl.broadcast_to(totals, BLOCK_N, NUM_GROUPS)


@triton.jit
def _load_weights(
    word_ptrs, scale_rows, word, WORDS_PER_ROW: tl.constexpr, BLOCK_WORDS: tl.constexpr
):
    """Load one iteration's words of codes and of scales. Past the end of a row, both are zero."""
    NUM_GROUPS: tl.constexpr = BLOCK_WORDS // GROUP
    groups = word // BLOCK_WORDS * NUM_GROUPS + tl.arange(0, NUM_GROUPS)[None, :]
    if WORDS_PER_ROW % BLOCK_WORDS == 0:
        words = tl.load(word_ptrs + word)
        scale_words = tl.load(scale_rows[:, None] + groups)
    else:
        in_row = word + tl.arange(0, BLOCK_WORDS) < WORDS_PER_ROW
        words = tl.load(word_ptrs + word, in_row[None, :], 0)
        scale_words = tl.load(scale_rows[:, None] + groups, groups < WORDS_PER_ROW // GROUP, 0)
    return words, scale_words


@triton.jit
def _load_inputs(
    x_ptrs, mask, word, INDEX: tl.constexpr, K: tl.constexpr, WORDS_PER_ROW: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
):  # fmt: skip
    """Load the inputs that belong to slice number INDEX of the words from `word` on."""
    if NUM_SLICES * WORDS_PER_ROW > K or WORDS_PER_ROW % BLOCK_WORDS:
        in_row = word + tl.arange(0, BLOCK_WORDS) < min(WORDS_PER_ROW, K - INDEX * WORDS_PER_ROW)
        mask &= in_row[:, None]
    return tl.load(x_ptrs + INDEX * WORDS_PER_ROW + word, mask, 0.0)


@triton.jit
def _decode_codes(words, INDEX: tl.constexpr, DTYPE: tl.constexpr):
    """Move each code's bits into a 16-bit float, without correcting the exponent's bias."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    LOWEST_BIT: tl.constexpr = HALF.fp_mantissa_width - 1
    SIGN_SHIFT: tl.constexpr = SIGN_BITS[INDEX] - 15
    MAGNITUDE_SHIFT: tl.constexpr = MAGNITUDE_BITS[INDEX] - LOWEST_BIT
    if SIGN_SHIFT == MAGNITUDE_SHIFT:
        bits = shift_mask_or(words, SIGN_SHIFT, (7 << LOWEST_BIT) - 0x8000, 0)
    else:
        sign = shift_mask_or(words, SIGN_SHIFT, -0x8000, 0)
        bits = shift_mask_or(words, MAGNITUDE_SHIFT, 7 << LOWEST_BIT, sign)
    return bits.to(HALF, bitcast=True)


@triton.jit
def _decode_scales(scale_words, INDEX: tl.constexpr):
    bits = (scale_words >> 8 * INDEX & 0xFF) << SCALE_LOWEST_BIT
    return bits.to(tl.int16).to(tl.float16, bitcast=True)
