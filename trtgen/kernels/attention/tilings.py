"""The shapes of the attention kernels' programs, and how a step's tiles become a work list.

A work list has TILE_WORDS words for each split of each tile:

    0  an upper bound on the tile's position, which only the planner uses
    1  the tile's first token in the step       2  its number of tokens, which is 0 in padding
    3  the offset of its block table            4  the row of position 0 in the RoPE table
    5  the split's index                        6  the tile's number of splits
    7  the number of partial results that the tiles before it leave
"""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from trtgen.graph.builder import DType
from trtgen.kernels.compile import HOPPER, Target, power_of_two
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, MAX_DRAFTS
from trtgen.models.config import ModelConfig

TILE_WORDS = 8
FEW_TILES = 8  # A step with at most this many tiles gets twice as many splits.
MAX_SPAN_TOKENS = 1 + MAX_DRAFTS
MIN_DOT = 16  # The smallest side of a matmul in Triton.
MIN_LARGE_STEP = 768  # Only steps of more tokens than this gain from larger prefill tiles.
# The settings of prefill with 128 rows on Hopper, by the padded head size.
LARGE_TILES: dict[int, dict[str, Any]] = {
    64: {"num_warps": 8, "max_registers": 128},
    128: {"num_warps": 4, "num_stages": 4},
    256: {"num_warps": 8},
}

Tile = tuple[int, int, int, int, int]  # The first five words of a work list's entry.
_position_of = itemgetter(0)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """The shape of one kernel's programs, and how finely it splits the keys (split-KV)."""

    block_m: int  # The rows of a program: its tokens times the query heads of a KV head.
    block_n: int  # The keys in one iteration of its loop.
    merge_rows: int  # The rows that are not padding, rounded up to a power of two.
    tile_tokens: int  # The most tokens in a tile.
    target_splits: int  # All keys of a step are divided into about this many splits.
    min_split_keys: int  # Fewer keys than this are not worth a split.
    # A step with more than FEW_TILES tiles gets this many times `target_splits`.
    large_batch_split_factor: int = 1
    num_row_groups: int = 1  # The programs among which a tile's rows are divided.
    num_warps: int = 4
    num_stages: int = 5  # A block's number loads first, so two blocks of keys are in flight.
    max_registers: int | None = None

    def max_entries(self, num_tiles: int) -> int:
        """Return the most entries in the work list of up to `num_tiles` tiles."""
        counts = min(num_tiles, FEW_TILES), num_tiles
        return max(count + self._num_splits(count) for count in counts)

    @property
    def max_partials(self) -> int:
        """Return the most partial results that the splits of a step can leave.

        Only a tile with more than a split's keys is split, so rounding at most doubles the splits.
        """
        return 2 * max(self._num_splits(FEW_TILES), self._num_splits(FEW_TILES + 1))

    def work_list(self, tiles: list[Tile]) -> list[int]:
        """Split the long tiles, so that a few sequences fill the GPU too, and list those first."""
        tiles.sort(key=_position_of, reverse=True)
        total_keys = sum(map(_position_of, tiles))
        split_keys = max(self.min_split_keys, -(-total_keys // self._num_splits(len(tiles))))
        words: list[int] = []
        num_partials = 0
        for tile in tiles:
            if tile[0] <= split_keys:
                words += tile
                words += 0, 1, 0
                continue
            num_splits = -(-tile[0] // split_keys)
            for split in range(num_splits):
                words += (*tile, split, num_splits, num_partials)
            num_partials += num_splits
        return words

    def _num_splits(self, num_tiles: int) -> int:
        """Return the number of splits into which a step's keys are divided, roughly."""
        factor = 2 if num_tiles <= FEW_TILES else self.large_batch_split_factor
        return self.target_splits * factor


class Tilings:
    """Each kernel's tiling for one shape of heads on one GPU. An 8-bit cache is `quantized`."""

    def __init__(self, config: ModelConfig, dtype: DType, target: Target, quantized: bool) -> None:
        self._config = config
        self._target = target
        self._group = config.heads // config.kv_heads
        self.block_d = max(MIN_DOT, power_of_two(config.head_dim))

        # 16-bit matmuls run on the tensor cores. In FP32 they need four times the registers.
        row_cost = self.block_d * (1 if dtype.itemsize == 2 else 4)
        block_n = max(MIN_DOT, min(BLOCK_SIZE, 8192 // row_cost))
        self._max_rows = max(MIN_DOT, min(BLOCK_SIZE, 16384 // row_cost))
        group_rows = power_of_two(self._group)
        splits_to_fill_gpu = max(1, target.multiprocessors // config.kv_heads)
        self.decode = Tiling(
            block_m=max(MIN_DOT, group_rows),
            block_n=block_n,
            merge_rows=group_rows,
            tile_tokens=1,
            target_splits=min(splits_to_fill_gpu, 64),
            min_split_keys=BLOCK_SIZE,
            # With an 8-bit cache, a batch waits for its longest program and not for the memory.
            large_batch_split_factor=2 if quantized else 1,
        )
        prefill_rows = max(self._max_rows, group_rows)
        is_tuned = (
            target.capability == HOPPER and dtype.itemsize == 2 and self.block_d in LARGE_TILES
        )
        self._small_prefill = Tiling(
            block_m=prefill_rows,
            block_n=BLOCK_SIZE if is_tuned else block_n,
            merge_rows=prefill_rows,
            tile_tokens=prefill_rows // self._group,
            target_splits=min(splits_to_fill_gpu, 32),
            min_split_keys=512,
        )
        self._large_prefill = self._small_prefill
        if is_tuned:
            rows = max(128, group_rows)
            settings = LARGE_TILES[self.block_d]
            if quantized:  # Dequantizing a block needs more registers than a limit would leave.
                settings = settings | {"max_registers": None}
            self._large_prefill = replace(
                self._small_prefill,
                block_m=rows,
                merge_rows=rows,
                tile_tokens=rows // self._group,
                **settings,
            )
        tokens_to_fill_gpu = splits_to_fill_gpu * self._large_prefill.tile_tokens
        self._max_small_step = max(MIN_LARGE_STEP, tokens_to_fill_gpu)
        self._verify_tilings: dict[tuple[int, int], Tiling] = {}

    def prefill(self, num_tokens: int) -> Tiling:
        """Return the tiling for prompt chunks. Large tiles are faster, once they fill the GPU."""
        return self._small_prefill if num_tokens <= self._max_small_step else self._large_prefill

    def verify(self, num_spans: int, span_tokens: int) -> Tiling:
        """Return the tiling of a step that verifies drafts.

        Few spans get programs of few rows, so that they fill the GPU without many splits to merge.
        More spans get more rows, so that fewer programs read the same keys. A tiling never has
        fewer splits than one for fewer spans, so a bucket's launch holds any step that fits it.
        """
        if tiling := self._verify_tilings.get((num_spans, span_tokens)):
            return tiling
        num_rows = span_tokens * self._group
        # Without Hopper's wgmma instructions, more than 32 rows spill registers.
        rows_in_registers = 64 if self._target.capability == HOPPER else 32
        max_rows = min(self._max_rows, rows_in_registers, power_of_two(num_rows))
        multiprocessors = self._target.multiprocessors
        kv_heads = self._config.kv_heads
        block_m = MIN_DOT
        while block_m < max_rows and num_spans * kv_heads * num_rows > multiprocessors * block_m:
            block_m *= 2
        num_row_groups = -(-num_rows // block_m)
        # Merging costs more than in `decode`, so a lone span gets about one program for each
        # multiprocessor. With many row groups it gets two, or its splits would be too long.
        fewer_splits = max(num_row_groups, min(2 * num_row_groups, 4))
        tiling = self._verify_tilings[num_spans, span_tokens] = replace(
            self.decode,
            block_m=block_m,
            merge_rows=min(block_m, power_of_two(num_rows)),
            tile_tokens=MAX_SPAN_TOKENS,
            target_splits=max(1, self.decode.target_splits // fewer_splits),
            large_batch_split_factor=1,
            num_row_groups=num_row_groups,
        )
        return tiling

    def max_prefill_entries(self, num_tokens: int) -> int:
        """Count the full tiles, a partly filled one for each prompt chunk, and their splits.

        A step that is padded to a large bucket may have small tiles. The large kernel takes those.
        """
        small_tiles = min(num_tokens, self._max_small_step) // self._small_prefill.tile_tokens
        full_tiles = max(small_tiles, num_tokens // self._large_prefill.tile_tokens)
        return self._small_prefill.max_entries(full_tiles + min(num_tokens // 2, MAX_CHUNKS))
