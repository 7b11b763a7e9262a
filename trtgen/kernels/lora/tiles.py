"""The work list of the LoRA kernels: a step's tokens, grouped by their adapter.

The list consists of tiles. Each has TILE_WORDS integers:

    the adapter's first page, and its number of pages
    TILE_ROWS rows of tokens, each counted from 1, so that zeros are padding

Tokens without an adapter have tiles with no pages, and their delta is zero.
"""

import math
from collections.abc import Sequence

from trtgen.kernels.span import AdapterPages, Span

TILE_ROWS = 16
TILE_WORDS = 2 + TILE_ROWS


def adapter_tiles(spans: Sequence[Span]) -> list[int]:
    rows_by_adapter: dict[AdapterPages, list[int]] = {}
    end = 1
    for span in spans:
        start = end
        end += len(span.tokens)
        rows_by_adapter.setdefault(span.adapter, []).extend(range(start, end))

    words: list[int] = []
    for pages, rows in rows_by_adapter.items():
        rows += [0] * (-len(rows) % TILE_ROWS)
        for start in range(0, len(rows), TILE_ROWS):
            words += pages
            words += rows[start : start + TILE_ROWS]
    return words


def max_tiles(num_tokens: int, num_slots: int) -> int:
    """Return the most tiles of a step. Each group but one can add a tile that is nearly empty."""
    return min(num_tokens, math.ceil(num_tokens / TILE_ROWS) + num_slots)
