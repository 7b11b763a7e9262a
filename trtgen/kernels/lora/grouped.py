"""The Triton kernels that apply LoRA to a batch, in which each token has its own adapter.

tiles.py describes `tiles`, and graph/adapter_pool.py describes the pages, in which `a` and `b` lie.
The grids suit the largest step, so some programs have no work. Each still waits for the kernel
before it, as the next kernel waits only for this one.
"""

import triton
import triton.language as tl


@triton.jit
def lora_shrink(
    x, a, tiles, shrunk,
    K: tl.constexpr, NUM_SEGMENTS: tl.constexpr,
    PAGE_SIZE: tl.constexpr, PAGE_RANK: tl.constexpr, MAX_PAGES: tl.constexpr,
    TILE_ROWS: tl.constexpr, SPLIT_K: tl.constexpr, K_PER_SPLIT: tl.constexpr,
    BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Compute `x @ A.T` into `shrunk`: [tiles, pages, segments, SPLIT_K, TILE_ROWS, PAGE_RANK].

    A program computes one of those blocks of TILE_ROWS by PAGE_RANK.
    """
    program = tl.program_id(0)
    split = program % SPLIT_K
    segment = program // SPLIT_K % NUM_SEGMENTS
    page = program // (SPLIT_K * NUM_SEGMENTS) % MAX_PAGES
    tile = program // (SPLIT_K * NUM_SEGMENTS * MAX_PAGES)
    first_page, num_pages, rows = _read_tile(tiles, tile, TILE_ROWS)
    if EARLY:
        tl.extra.cuda.gdc_wait()

    if page < num_pages:
        ranks = tl.arange(0, PAGE_RANK)
        a += (first_page + page) * PAGE_SIZE + segment * PAGE_RANK * K
        accumulator = tl.zeros([TILE_ROWS, PAGE_RANK], tl.float32)
        for start in range(0, K_PER_SPLIT, BLOCK_K):
            k = split * K_PER_SPLIT + start + tl.arange(0, BLOCK_K)
            x_mask = (rows >= 0)[:, None] & (k < K)[None, :]
            inputs = tl.load(x + rows[:, None] * K + k[None, :], x_mask, 0.0)
            weights = tl.load(a + ranks[None, :] * K + k[:, None], (k < K)[:, None], 0.0)
            accumulator = tl.dot(inputs, weights, accumulator, input_precision="ieee")
        block = tl.arange(0, TILE_ROWS)[:, None] * PAGE_RANK + ranks[None, :]
        tl.store(shrunk + program * (TILE_ROWS * PAGE_RANK) + block, accumulator)


@triton.jit
def lora_expand(
    shrunk, b, tiles, out,
    N: tl.constexpr, NUM_SEGMENTS: tl.constexpr,
    START_1: tl.constexpr, START_2: tl.constexpr, START_3: tl.constexpr,
    PAGE_SIZE: tl.constexpr, PAGE_RANK: tl.constexpr, MAX_PAGES: tl.constexpr,
    TILE_ROWS: tl.constexpr, SPLIT_K: tl.constexpr, NUM_COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Add up the splits of `shrunk`, and multiply by B. A program writes NUM_COLUMNS of a tile."""
    NUM_COLUMN_BLOCKS: tl.constexpr = (N + NUM_COLUMNS - 1) // NUM_COLUMNS
    BLOCK_SIZE: tl.constexpr = TILE_ROWS * PAGE_RANK
    tile = tl.program_id(0) // NUM_COLUMN_BLOCKS
    segment, columns, column_mask = find_columns(
        tl.program_id(0) % NUM_COLUMN_BLOCKS, N, START_1, START_2, START_3, NUM_COLUMNS, BLOCK_N
    )
    first_page, num_pages, rows = _read_tile(tiles, tile, TILE_ROWS)
    if EARLY:
        tl.extra.cuda.gdc_wait()

    ranks = tl.arange(0, PAGE_RANK)
    block = tl.arange(0, TILE_ROWS)[:, None] * PAGE_RANK + ranks[None, :]
    b_offsets = ranks[:, None] * N + columns[None, :]
    accumulator = tl.zeros([TILE_ROWS, BLOCK_N], tl.float32)
    for page in range(num_pages):
        weights = tl.load(
            b + (first_page + page) * PAGE_SIZE + b_offsets, column_mask[None, :], 0.0
        )
        first_block = ((tile * MAX_PAGES + page) * NUM_SEGMENTS + segment) * SPLIT_K
        sums = tl.zeros([TILE_ROWS, PAGE_RANK], tl.float32)
        for split in tl.static_range(SPLIT_K):
            sums += tl.load(shrunk + (first_block + split) * BLOCK_SIZE + block)
        accumulator = tl.dot(sums.to(weights.dtype), weights, accumulator, input_precision="ieee")
    mask = (rows >= 0)[:, None] & column_mask[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], accumulator.to(out.dtype.element_ty), mask)


@triton.jit
def find_columns(
    index, N: tl.constexpr, START_1: tl.constexpr, START_2: tl.constexpr, START_3: tl.constexpr,
    NUM_COLUMNS: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Return the segment of a block of NUM_COLUMNS outputs, their columns, and a mask for those.

    Segment i starts at START_i, which is a multiple of NUM_COLUMNS, or N if there is no segment i.
    """
    start = index * NUM_COLUMNS
    segment = (start >= START_1).to(tl.int32) + (start >= START_2).to(tl.int32)
    segment += (start >= START_3).to(tl.int32)
    offsets = tl.arange(0, BLOCK_N)
    return segment, start + offsets, (offsets < NUM_COLUMNS) & (start + offsets < N)


@triton.jit
def _read_tile(tiles, tile, TILE_ROWS: tl.constexpr):
    """Return a tile's first page, its number of pages, and its rows, with -1 for padding."""
    entry = tiles + tile * (2 + TILE_ROWS)
    rows = tl.load(entry + 2 + tl.arange(0, TILE_ROWS)) - 1
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), rows
