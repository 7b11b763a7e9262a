"""The Triton kernels that apply LoRA to a lone token. Its adapter is that of the first tile.

These take little more than the latency of their loads. So they load their weights before they wait
for the kernel before them, and the shrink applies the RMSNorm, which saves that kernel.
"""

import triton
import triton.language as tl

from trtgen.kernels.lora.grouped import find_columns


@triton.jit
def lora_shrink_token(
    x, a, gain, tiles, shrunk,
    K: tl.constexpr, NUM_SEGMENTS: tl.constexpr, PAGE_SIZE: tl.constexpr, PAGE_RANK: tl.constexpr,
    HAS_NORM: tl.constexpr, NORM_EPSILON: tl.constexpr, GAIN_OFFSET: tl.constexpr,
    BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Compute `A @ x` into `shrunk`: [pages, segments, PAGE_RANK], with a program for each sum."""
    page = tl.program_id(0) // (NUM_SEGMENTS * PAGE_RANK)
    row = tl.program_id(0) % (NUM_SEGMENTS * PAGE_RANK)
    k = tl.arange(0, BLOCK_K)
    mask = k < tl.where(page < tl.load(tiles + 1), K, 0)
    weights = tl.load(a + (tl.load(tiles).to(tl.int64) + page) * PAGE_SIZE + row * K + k, mask, 0.0)
    weights = weights.to(tl.float32)
    if HAS_NORM:
        weights *= tl.load(gain + k, mask, 0.0).to(tl.float32) + GAIN_OFFSET
    if EARLY:
        tl.extra.cuda.gdc_wait()

    inputs = tl.load(x + k, mask, 0.0).to(tl.float32)
    result = tl.sum(weights * inputs, 0)
    if HAS_NORM:
        result /= tl.sqrt(tl.sum(inputs * inputs, 0) / K + NORM_EPSILON)
    tl.store(shrunk + tl.program_id(0), result)


@triton.jit
def lora_expand_token(
    shrunk, b, tiles, out,
    N: tl.constexpr, NUM_SEGMENTS: tl.constexpr,
    START_1: tl.constexpr, START_2: tl.constexpr, START_3: tl.constexpr,
    PAGE_SIZE: tl.constexpr, PAGE_RANK: tl.constexpr,
    NUM_COLUMNS: tl.constexpr, BLOCK_N: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Multiply `shrunk` by B. A program writes NUM_COLUMNS of the outputs."""
    segment, columns, column_mask = find_columns(
        tl.program_id(0), N, START_1, START_2, START_3, NUM_COLUMNS, BLOCK_N
    )
    first_page = tl.load(tiles).to(tl.int64)
    num_pages = tl.load(tiles + 1)
    ranks = tl.arange(0, PAGE_RANK)[:, None]
    b_ptrs = b + first_page * PAGE_SIZE + ranks * N + columns[None, :]
    rank_mask = ranks < num_pages * PAGE_RANK
    first_weights = tl.load(b_ptrs, rank_mask & column_mask[None, :], 0.0)
    if EARLY:
        tl.extra.cuda.gdc_wait()

    shrunk_ptrs = shrunk + segment * PAGE_RANK + ranks
    terms = first_weights.to(tl.float32) * tl.load(shrunk_ptrs, rank_mask, 0.0)
    for page in range(1, num_pages):
        b_ptrs += PAGE_SIZE
        weights = tl.load(b_ptrs, column_mask[None, :], 0.0).to(tl.float32)
        terms += weights * tl.load(shrunk_ptrs + page * NUM_SEGMENTS * PAGE_RANK)
    tl.store(out + columns, tl.sum(terms, 0).to(out.dtype.element_ty), column_mask)
