"""How a Triton program reads its tile from a work list, which tilings.py describes."""

import triton
import triton.language as tl

TILE_WORDS = tl.constexpr(8)


@triton.jit
def load_tile(tile, positions):
    """Return a tile's first token, token count, position, block table offset and RoPE offset."""
    # The step's first position loads beside the tile, so a lone sequence waits for only one load.
    first_position = tl.load(positions)
    token = tl.load(tile + 1)
    # No position is negative. The comparison only keeps the compiler from delaying that load.
    num_tokens = tl.where(first_position >= 0, tl.load(tile + 2), 0)
    table_offset = tl.load(tile + 3)
    rope_offset = tl.load(tile + 4)
    position = tl.load(positions + token, token > 0, first_position)
    return token, num_tokens, position, table_offset, rope_offset


@triton.jit
def query_rows(
    first_row, kv_head, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr
):
    """Return each row's token within the tile, and the offset of its head among the queries."""
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    return rows // GROUP, (kv_head * GROUP + rows % GROUP) * HEAD_DIM


@triton.jit
def load_split(tile, program, programs_per_tile):
    """Return a tile's split, its number of splits, and this program's first partial result."""
    split = tl.load(tile + 5)
    num_splits = tl.load(tile + 6)
    earlier_splits = tl.load(tile + 7)
    return split, num_splits, earlier_splits * programs_per_tile + program * num_splits
