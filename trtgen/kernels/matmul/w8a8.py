"""The Triton kernels for W8A8 matmuls, in which weights and activations are both FP8 or both int8.

One kernel quantizes the activations, with dynamic scales, and `w8a8_matmul` then multiplies on the
8-bit tensor cores. It reads the same packed weights as quantized_moe_matmul.py, which small steps
use. A 16-bit word there holds the codes of the columns `i` and `WORDS_PER_ROW + i`.

- With a scale for each weight row, the activations are interleaved in the same way. A dot product
  does not depend on the order of K, so the matmul then takes both operands as plain bytes.
- With a scale for each group of columns, the two codes of a word have different scales. The matmul
  separates them in registers, and the activations keep their order.

For KIND "uint8", a weight's code is its int8 value plus 128.
"""

import triton
import triton.language as tl

from trtgen.kernels.matmul.dequantize import INTERPRETED
from trtgen.kernels.matmul.moe_routing import load_tile


@triton.jit
def quantize_per_token(
    x, x_codes, x_scales, num_tokens_ptr,
    K: tl.constexpr, KIND: tl.constexpr, WORDS_PER_ROW: tl.constexpr, BLOCK: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Quantize one row of `x` in each program, with one scale, and interleave its halves."""
    row = tl.program_id(0)
    num_rows = tl.load(num_tokens_ptr) * ROWS_PER_TOKEN
    if EARLY:
        tl.extra.cuda.gdc_wait()
    if row < num_rows:
        columns = tl.arange(0, BLOCK)
        pointers = x + row * K + columns
        first = tl.load(pointers, columns < min(WORDS_PER_ROW, K), 0.0).to(tl.float32)
        second = tl.load(pointers + WORDS_PER_ROW, columns < K - WORDS_PER_ROW, 0.0).to(tl.float32)
        largest = tl.max(tl.maximum(_magnitude(first), _magnitude(second)), 0)
        scale, inverse = _scale_and_inverse(largest, KIND)
        # Triton 3.6 compiles wrong code if FP8 codes are first rounded and then packed by shifts.
        codes = _encode(tl.interleave(first, second) * inverse, KIND)
        offsets = tl.arange(0, 2 * BLOCK)
        code_ptrs = x_codes.to(tl.pointer_type(tl.uint8)) + row * 2 * WORDS_PER_ROW + offsets
        tl.store(code_ptrs, codes, offsets < 2 * WORDS_PER_ROW)
        tl.store(x_scales + row, scale)


@triton.jit
def quantize_per_group(
    x, x_codes, x_scales, num_tokens_ptr,
    K: tl.constexpr, KIND: tl.constexpr, WORDS_PER_ROW: tl.constexpr, BLOCK: tl.constexpr,
    GROUP_SIZE: tl.constexpr, GROUPS_PER_ROW: tl.constexpr, ROWS_PER_TOKEN: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Quantize one row of `x` in each program, with a scale for each group of columns."""
    row = tl.program_id(0)
    num_rows = tl.load(num_tokens_ptr) * ROWS_PER_TOKEN
    if EARLY:
        tl.extra.cuda.gdc_wait()
    if row < num_rows:
        groups = tl.arange(0, 2 * BLOCK // GROUP_SIZE)
        columns = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        values = tl.load(x + row * K + columns, columns < K, 0.0).to(tl.float32)
        scales, inverses = _scale_and_inverse(tl.max(_magnitude(values), 1), KIND)
        codes = _encode(values * inverses[:, None], KIND)
        pointers = x_codes.to(tl.pointer_type(tl.uint8)) + row * 2 * WORDS_PER_ROW + columns
        tl.store(pointers, codes, columns < 2 * WORDS_PER_ROW)
        tl.store(x_scales + row * GROUPS_PER_ROW + groups, scales, groups < GROUPS_PER_ROW)


@triton.jit
def _magnitude(values):
    """NaN counts as infinity, so that it reaches the result through the scale."""
    return tl.where(values == values, tl.abs(values), float("inf"))


@triton.jit
def _scale_and_inverse(largest, KIND: tl.constexpr):
    MAX_CODE: tl.constexpr = 448.0 if KIND == "e4m3" else 127.0
    largest = tl.maximum(largest, 1e-30)
    max_codes = tl.full(largest.shape, MAX_CODE, tl.float32)
    return largest * (1 / MAX_CODE), tl.math.div_rn(max_codes, largest)


@triton.jit
def _encode(values, KIND: tl.constexpr):
    """Round to the nearest E4M3 or int8 value, and return its bits."""
    if KIND == "e4m3":
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif INTERPRETED:  # Adding 1.5 * 2**23 leaves the rounded integer in the lowest bits.
        codes = (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)
    else:  # That addition would fuse with the scaling, and then round ties unlike the reference.
        codes = tl.inline_asm_elementwise(
            "cvt.rni.s32.f32 $0, $1;", "=r,r", [values], tl.int32, is_pure=True, pack=1
        ).to(tl.uint8)
    return codes


@triton.jit
def w8a8_matmul(
    x_codes, x_scales, out, weight, scales, bias, routing_weights, num_tokens_ptr, expert_rows,
    tiles, max_m_tiles,
    N: tl.constexpr, BIAS_SCALE: tl.constexpr, KIND: tl.constexpr, WORDS_PER_ROW: tl.constexpr,
    GROUP_SIZE: tl.constexpr, GROUPS_PER_ROW: tl.constexpr,
    IS_MOE: tl.constexpr, OUTPUTS_PER_INPUT: tl.constexpr, APPLY_ROUTING_WEIGHTS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Compute one tile of BLOCK_N output features and BLOCK_M rows in each program."""
    CODE: tl.constexpr = tl.float8e4nv if KIND == "e4m3" else tl.int8
    ROW_BYTES: tl.constexpr = 2 * WORDS_PER_ROW
    m_tile = tl.program_id(0) % max_m_tiles
    m_offsets = tl.arange(0, BLOCK_M)
    num_tokens = tl.load(num_tokens_ptr)
    if EARLY:
        tl.extra.cuda.gdc_wait()
    if IS_MOE:
        expert, start, num_rows = load_tile(tiles, m_tile, num_tokens)
    else:
        expert = 0
        num_rows = num_tokens - m_tile * BLOCK_M

    if num_rows > 0:
        # Padding must not load a real row, as all programs would queue for its lines in the L2
        # cache. An MoE matmul masks those loads. A dense one loads stale rows, which is faster.
        m_mask = (m_offsets < num_rows)[None, :]
        if IS_MOE:
            rows = tl.load(expert_rows + start + tl.minimum(m_offsets, num_rows - 1))
            x_mask = m_mask
        else:
            rows = m_tile * BLOCK_M + m_offsets
            x_mask = tl.full([1, BLOCK_M], True, tl.int1)
        x_rows = rows // OUTPUTS_PER_INPUT
        features = tl.program_id(0) // max_m_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
        weight_rows = expert * N + (features if N % BLOCK_N == 0 else tl.minimum(features, N - 1))
        k_offsets = tl.arange(0, BLOCK_K)
        x_ptrs = x_codes.to(tl.pointer_type(CODE)) + x_rows[None, :] * ROW_BYTES
        x_ptrs += k_offsets[:, None]
        row_offsets = weight_rows[:, None].to(tl.int64) * WORDS_PER_ROW

        if GROUP_SIZE:
            word_ptrs = weight + row_offsets + k_offsets[None, :]
            result = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
            for word in range(0, WORDS_PER_ROW, BLOCK_K):
                words = tl.load(word_ptrs + word)
                for index in tl.static_range(2):
                    column = index * WORDS_PER_ROW + word
                    group = column // GROUP_SIZE
                    weight_scales = tl.load(scales + weight_rows * GROUPS_PER_ROW + group)
                    input_scales = tl.load(x_scales + x_rows * GROUPS_PER_ROW + group)
                    codes = (words >> 8 * index).to(tl.int8).to(CODE, bitcast=True)
                    sums = tl.dot(codes, tl.load(x_ptrs + column, x_mask, 0.0))
                    result += sums * weight_scales.to(tl.float32)[:, None] * input_scales[None, :]
        else:
            code_ptrs = weight.to(tl.pointer_type(CODE)) + 2 * row_offsets + k_offsets[None, :]
            SUM: tl.constexpr = tl.float32 if KIND == "e4m3" else tl.int32
            sums = tl.zeros([BLOCK_N, BLOCK_M], SUM)
            for byte in range(0, ROW_BYTES, BLOCK_K):
                codes = tl.load(code_ptrs + byte)
                if KIND == "uint8":
                    codes ^= tl.full([], -128, tl.int8)
                sums = tl.dot(codes, tl.load(x_ptrs + byte, x_mask, 0.0), sums, out_dtype=SUM)
            result = sums.to(tl.float32) * tl.load(scales + weight_rows)[:, None]
            result *= tl.load(x_scales + x_rows)[None, :]

        if BIAS_SCALE != 0:
            result += tl.load(bias + weight_rows)[:, None].to(tl.float32) * BIAS_SCALE
        if APPLY_ROUTING_WEIGHTS:
            result *= tl.load(routing_weights + rows)[None, :]
        mask = m_mask & (features < N)[:, None]
        tl.store(out + rows[None, :] * N + features[:, None], result.to(out.dtype.element_ty), mask)
