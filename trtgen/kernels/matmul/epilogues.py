"""Triton functions that fuse the work after a quantized matmul into its kernel."""

import triton
import triton.language as tl


@triton.jit
def paired_gate_and_up(features, N: tl.constexpr):
    """Map a tile's features to rows of a merged gate and up matrix, so that the two alternate."""
    return features % 2 * (N // 2) + tl.minimum(features // 2, N // 2 - 1)


@triton.jit
def store_swiglu(
    accumulator, out, rows, m_mask, first_feature, N: tl.constexpr, OUTPUT_SCALE: tl.constexpr
):
    """Store `silu(gate) * up`, for a tile whose rows are pairs of gate and up."""
    NUM_PAIRS: tl.constexpr = accumulator.shape[0] // 2
    pairs = tl.reshape(accumulator, [NUM_PAIRS, 2, accumulator.shape[1]])
    gate, up = tl.split(tl.permute(pairs, [0, 2, 1]))
    result = gate * tl.sigmoid(gate) * up * OUTPUT_SCALE
    features = first_feature // 2 + tl.arange(0, NUM_PAIRS)
    mask = m_mask[None, :] & (features < N // 2)[:, None]
    pointers = out + rows[None, :] * (N // 2) + features[:, None]
    tl.store(pointers, result.to(out.dtype.element_ty), mask)


@triton.jit
def store_residual_and_norm(
    accumulator, out, residual, new_residual, gain, num_finished_tiles, features, m_mask,
    N: tl.constexpr, BLOCK_ROW: tl.constexpr, OUTPUT_SCALE: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """Add one token's tile to the residual. The last tile to finish applies RMSNorm to the sum."""
    NUM_TILES: tl.constexpr = (N + accumulator.shape[0] - 1) // accumulator.shape[0]
    offsets = tl.broadcast_to(features[:, None], accumulator.shape)
    mask = m_mask[None, :] & (offsets < N)
    total = tl.load(residual + offsets, mask, 0.0) + accumulator * OUTPUT_SCALE
    tl.store(new_residual + offsets, total, mask)

    tl.debug_barrier()
    if tl.atomic_add(num_finished_tiles, 1) == NUM_TILES - 1:
        tl.store(num_finished_tiles, 0)
        columns = tl.arange(0, BLOCK_ROW)
        row = tl.load(new_residual + columns, columns < N, 0.0, cache_modifier=".cg")
        gains = tl.load(gain + columns, columns < N, 0.0).to(tl.float32)
        normed = row * tl.rsqrt(tl.sum(row * row, 0) * (1 / N) + EPSILON) * gains
        tl.store(out + columns, normed.to(out.dtype.element_ty), columns < N)
