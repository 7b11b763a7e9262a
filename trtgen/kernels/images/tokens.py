"""The Triton kernels that bring images into the decoder. Each has a program for each token.

Only the process that compiles the kernels imports this module.
"""

import triton
import triton.language as tl


@triton.jit
def insert_features(
    feature_rows, features, output, normed, embedded, norm_weight, epsilon,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, ADDS: tl.constexpr, GAIN_OFFSET: tl.constexpr,
    WRITES_EMBEDDED: tl.constexpr,
):  # fmt: skip
    """Replace the hidden state of an image's token by its features, or with ADDS add them.

    The plan before has already applied the next layer's RMSNorm, so that is done again.
    """
    token = tl.program_id(0)
    row = tl.load(feature_rows + token) - 1
    if row >= 0:
        columns = tl.arange(0, BLOCK)
        mask = columns < HIDDEN
        own = token * HIDDEN + columns
        x = tl.load(features + row * HIDDEN + columns, mask, 0.0).to(tl.float32)
        if ADDS:
            x += tl.load(output + own, mask, 0.0)
        tl.store(output + own, x, mask)
        if WRITES_EMBEDDED:
            tl.store(embedded + own, x.to(embedded.dtype.element_ty), mask)
        gain = tl.load(norm_weight + columns, mask, 0.0).to(tl.float32) + GAIN_OFFSET
        deviation = tl.sqrt(tl.sum(x * x, 0) / HIDDEN + epsilon)
        tl.store(normed + own, (x / deviation * gain).to(normed.dtype.element_ty), mask)


@triton.jit
def fill_mrope_rows(
    cos_sin, mrope_positions, mrope_axes, ROTARY_DIM: tl.constexpr, BLOCK: tl.constexpr
):
    """Give each token a spare row of the RoPE table, with each column from its axis' position.

    `mrope_axes` has the axis of each column, and then the index of the first spare row.
    """
    token = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    mask = columns < ROTARY_DIM
    positions = tl.load(mrope_positions + 3 * token + tl.load(mrope_axes + columns, mask, 0))
    values = tl.load(cos_sin + positions * ROTARY_DIM + columns, mask, 0.0)
    spare_row = tl.load(mrope_axes + ROTARY_DIM) + token
    tl.store(cos_sin + spare_row * ROTARY_DIM + columns, values, mask)
