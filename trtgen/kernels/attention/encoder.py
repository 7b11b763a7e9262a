"""The Triton kernel of the vision encoder's attention. kernels/images/ has its reference.

Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl

from trtgen.kernels.attention.softmax import LOWEST, add_keys


@triton.jit
def attend_within_crop(
    query, key, value, out, count, scale,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Let each of `count` patches attend to all. Each array is [patches, NUM_HEADS, HEAD_DIM]."""
    STRIDE: tl.constexpr = NUM_HEADS * HEAD_DIM
    num_patches = tl.load(count)
    first_row = tl.program_id(0) // NUM_HEADS * BLOCK_M
    head_offset = tl.program_id(0) % NUM_HEADS * HEAD_DIM
    if first_row < num_patches:
        rows = first_row + tl.arange(0, BLOCK_M)[:, None]
        columns = tl.arange(0, BLOCK_N)
        dims = tl.arange(0, BLOCK_D)[None, :]
        in_head = dims < HEAD_DIM
        own = rows * STRIDE + head_offset + dims
        queries = tl.load(query + own, (rows < num_patches) & in_head, 0.0)
        softmax = (
            tl.full([BLOCK_M], LOWEST, tl.float32),
            tl.zeros([BLOCK_M], tl.float32),
            tl.zeros([BLOCK_M, BLOCK_D], tl.float32),
        )

        offsets = columns[:, None] * STRIDE + head_offset + dims
        unmasked_end = num_patches // BLOCK_N * BLOCK_N
        for start in range(0, unmasked_end, BLOCK_N):
            keys = tl.load(key + start * STRIDE + offsets, in_head, 0.0)
            values = tl.load(value + start * STRIDE + offsets, in_head, 0.0)
            softmax = add_keys(softmax, queries, keys, values, None, scale, 0.0)
        if unmasked_end < num_patches:  # The rows of padding hold stale values, which may be NaN.
            is_patch = unmasked_end + columns < num_patches
            mask = is_patch[:, None] & in_head
            last_keys = tl.load(key + unmasked_end * STRIDE + offsets, mask, 0.0)
            last_values = tl.load(value + unmasked_end * STRIDE + offsets, mask, 0.0)
            visible = is_patch[None, :]
            softmax = add_keys(softmax, queries, last_keys, last_values, visible, scale, 0.0)

        result = softmax[2] / softmax[1][:, None]
        tl.store(out + own, result.to(out.dtype.element_ty), (rows < num_patches) & in_head)
