"""Triton functions for split-KV: several programs each attend to a range of a sequence's keys.

Each leaves a partial result: MERGE_ROWS rows of its accumulator, then their running maxima, and
then their denominators. The last program to finish merges them, so no second kernel is needed.
"""

import triton
import triton.language as tl

from trtgen.kernels.attention.softmax import LOWEST


@triton.jit
def split_range(first, end, split, num_splits, BLOCK_N: tl.constexpr):
    """Return one split of the positions from `first` to `end`. It may be empty."""
    first = tl.maximum(first, 0) // BLOCK_N * BLOCK_N
    length = tl.cdiv(tl.cdiv(end - first, BLOCK_N), num_splits) * BLOCK_N
    return first + split * length, tl.minimum(first + (split + 1) * length, end)


@triton.jit
def finish_split(
    softmax, out, first_row, num_rows, partials, arrivals, split, num_splits, first_partial,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    MERGE_ROWS: tl.constexpr, MERGE_SPLITS: tl.constexpr,
):  # fmt: skip
    """Write the output if this is the only split or the last to finish, else a partial result."""
    running_max, denominator, accumulator = softmax
    BLOCK_D: tl.constexpr = accumulator.shape[1]
    PARTIAL_SIZE: tl.constexpr = MERGE_ROWS * (BLOCK_D + 4)  # The spare items keep it aligned.
    if num_splits == 1:
        result = accumulator / denominator[:, None]
        _write_output(out, result, first_row, num_rows, NUM_HEADS, GROUP, HEAD_DIM)
    else:
        rows = tl.arange(0, accumulator.shape[0])
        dims = tl.arange(0, BLOCK_D)[None, :]
        is_row = rows < num_rows
        partials += first_partial * PARTIAL_SIZE
        partial = partials + split * PARTIAL_SIZE
        tl.store(partial + rows[:, None] * BLOCK_D + dims, accumulator, is_row[:, None])
        tl.store(partial + MERGE_ROWS * BLOCK_D + rows, running_max, is_row)
        tl.store(partial + MERGE_ROWS * (BLOCK_D + 1) + rows, denominator, is_row)
        tl.debug_barrier()  # All threads have stored before one of them announces it.
        if tl.atomic_add(arrivals + first_partial, 1) == num_splits - 1:
            tl.store(arrivals + first_partial, 0)  # The next launch counts from zero.
            merged = _merge(
                partials, num_splits, num_rows, BLOCK_D, MERGE_ROWS, MERGE_SPLITS, PARTIAL_SIZE
            )
            _write_output(out, merged, first_row, num_rows, NUM_HEADS, GROUP, HEAD_DIM)


@triton.jit
def _merge(
    partials, num_splits, num_rows,
    BLOCK_D: tl.constexpr, MERGE_ROWS: tl.constexpr, MERGE_SPLITS: tl.constexpr,
    PARTIAL_SIZE: tl.constexpr,
):  # fmt: skip
    """Combine the partial results, MERGE_SPLITS at a time so that their loads overlap."""
    rows = tl.arange(0, MERGE_ROWS)[None, :, None]
    dims = tl.arange(0, BLOCK_D)[None, None, :]
    running_max = tl.full([MERGE_SPLITS, MERGE_ROWS, 1], LOWEST, tl.float32)
    denominator = tl.zeros([MERGE_SPLITS, MERGE_ROWS, 1], tl.float32)
    accumulator = tl.zeros([MERGE_SPLITS, MERGE_ROWS, BLOCK_D], tl.float32)
    for first_split in range(0, num_splits, MERGE_SPLITS):
        splits = first_split + tl.arange(0, MERGE_SPLITS)[:, None, None]
        mask = (splits < num_splits) & (rows < num_rows)
        partial = partials + splits * PARTIAL_SIZE
        maxima = partial + MERGE_ROWS * BLOCK_D + rows
        # Other multiprocessors wrote these, so the loads must bypass the L1 cache.
        split_values = tl.load(partial + rows * BLOCK_D + dims, mask, 0.0, cache_modifier=".cg")
        split_max = tl.load(maxima, mask, LOWEST, cache_modifier=".cg")
        split_denominator = tl.load(maxima + MERGE_ROWS, mask, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(running_max, split_max)
        rescale = tl.exp2(running_max - new_max)
        weight = tl.exp2(split_max - new_max)
        denominator = denominator * rescale + split_denominator * weight
        accumulator = accumulator * rescale + split_values * weight
        running_max = new_max
    weight = tl.exp2(running_max - tl.max(running_max, 0)[None, :, :])
    return tl.sum(accumulator * weight, 0) / tl.sum(denominator * weight, 0)


@triton.jit
def _write_output(
    out, result, first_row, num_rows,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Store a result's rows. `out` points to the KV head's first query head in the first token."""
    rows = first_row + tl.arange(0, result.shape[0])[:, None]
    dims = tl.arange(0, result.shape[1])[None, :]
    offsets = (rows // GROUP * NUM_HEADS + rows % GROUP) * HEAD_DIM + dims
    mask = (rows < first_row + num_rows) & (dims < HEAD_DIM)
    tl.store(out + offsets, result.to(out.dtype.element_ty), mask)
