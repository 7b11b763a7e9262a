"""Plans paged attention: the kernels that a model and a GPU get, and each step's work lists.

A work list has TILE_WORDS words for each split of each tile:

    0  an upper bound on the tile's position, which only the planner uses
    1  the tile's first token in the step       2  its number of tokens, which is 0 in padding
    3  the offset of its block table            4  the row of position 0 in the RoPE table
    5  the split's index                        6  the tile's number of splits
    7  the number of partial results that the tiles before it leave
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from trtgen.errors import ArgumentError
from trtgen.graph.builder import DType
from trtgen.kernels.attention.cache_dtypes import CACHE_DTYPES
from trtgen.kernels.compile import (
    HOPPER,
    POINTERS,
    Arguments,
    Launch,
    Target,
    TritonKernel,
    power_of_two,
)
from trtgen.kernels.layers import Layer
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, MAX_DRAFTS, Span, StepMode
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
    num_row_groups: int = 1  # The programs among which a tile's rows are divided.
    num_warps: int = 4
    num_stages: int = 5  # A block's number loads first, so two blocks of keys are in flight.
    max_registers: int | None = None

    def max_entries(self, num_tiles: int) -> int:
        """Return the most entries in the work list of up to `num_tiles` tiles."""
        with_few_tiles = min(num_tiles, FEW_TILES) + 2 * self.target_splits
        return max(with_few_tiles, num_tiles + self.target_splits)

    @property
    def max_partials(self) -> int:
        """Return the most partial results that the splits of a step can leave.

        Only a tile with more than a split's keys is split, so rounding at most doubles the splits.
        """
        return 4 * self.target_splits

    def work_list(self, tiles: list[Tile]) -> list[int]:
        """Split the long tiles, so that a few sequences fill the GPU too, and list those first."""
        tiles.sort(key=_position_of, reverse=True)
        target_splits = self.target_splits * (2 if len(tiles) <= FEW_TILES else 1)
        total_keys = sum(map(_position_of, tiles))
        split_keys = max(self.min_split_keys, -(-total_keys // target_splits))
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


class PagedAttention:
    """The planner for all layers that have the heads of `config`."""

    def __init__(
        self, config: ModelConfig, dtype: DType, target: Target, kv_cache_dtype: str | None = None
    ) -> None:
        self._config = config
        self._dtype = dtype
        self._target = target
        self._cache_pointer = _cache_pointer(dtype, kv_cache_dtype, target)
        self._group = config.heads // config.kv_heads
        self._block_d = max(MIN_DOT, power_of_two(config.head_dim))
        # Steps that verify drafts use the list of decode tiles too.
        self._decode_list = f"decode-{self._group}-{config.head_dim}"
        self._prefill_list = f"prefill-{self._group}-{config.head_dim}"

        # 16-bit matmuls run on the tensor cores. In FP32 they need four times the registers.
        row_cost = self._block_d * (1 if dtype.itemsize == 2 else 4)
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
        )
        prefill_rows = max(self._max_rows, group_rows)
        is_tuned = (
            target.capability == HOPPER and dtype.itemsize == 2 and self._block_d in LARGE_TILES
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
            # More warps share the work of dequantizing a block.
            settings = {"num_warps": 8} if kv_cache_dtype else LARGE_TILES[self._block_d]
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
            num_row_groups=num_row_groups,
        )
        return tiling

    def input_sizes(self, max_tokens: int, max_spans: int) -> dict[str, int]:
        """Return the most int32 words that each work list has, in a step of any mode."""
        return {
            self._decode_list: TILE_WORDS * self.decode.max_entries(min(max_tokens, max_spans)),
            self._prefill_list: TILE_WORDS * self._max_prefill_entries(max_tokens),
        }

    def plan(
        self,
        spans: Sequence[Span],
        mode: StepMode,
        longrope_offset: int,
        span_tokens: int = MAX_SPAN_TOKENS,
    ) -> dict[str, list[int]]:
        """Return a step's work lists. The RoPE table's LongRoPE rows start at `longrope_offset`."""
        decode_tiles: list[Tile] = []
        prefill_tiles: list[Tile] = []
        verifies = mode == "verify"
        step_tokens = sum(len(span.tokens) for span in spans) if mode == "mixed" else 0
        prefill = self.prefill(step_tokens)
        tile_tokens = prefill.tile_tokens
        token = table_offset = 0
        for span in spans:
            num_tokens = len(span.tokens)
            rope_offset = longrope_offset if span.long_rope else span.rope_offset
            if num_tokens == 1 or verifies:
                decode_tiles.append((span.start, token, num_tokens, table_offset, rope_offset))
            else:
                for done in range(0, num_tokens, tile_tokens):
                    size = min(tile_tokens, num_tokens - done)
                    tile = span.start + done, token + done, size, table_offset, rope_offset
                    prefill_tiles.append(tile)
            token += num_tokens
            table_offset += len(span.block_table)
        tiling = self.verify(len(spans), span_tokens) if verifies else self.decode
        return {
            self._decode_list: tiling.work_list(decode_tiles),
            self._prefill_list: prefill.work_list(prefill_tiles) if prefill_tiles else [],
        }

    def launches(
        self,
        layer: Layer,
        num_tokens: int,
        max_spans: int,
        mode: StepMode,
        span_tokens: int = MAX_SPAN_TOKENS,
        causal: bool = True,
    ) -> list[Launch]:
        """Return a layer's launches.

        Without `causal`, all tokens of a span that verifies see each other. A token of a prompt
        chunk then sees the keys up to its entry in "last_keys", if those reach past its own.
        """
        assert causal or mode != "decode"
        num_spans = min(num_tokens, max_spans)
        launches = []
        if mode == "mixed":
            queries = {"queries": num_tokens * layer.config.attention_width * self._dtype.itemsize}
            num_entries = self._max_prefill_entries(num_tokens)
            prefill = self.prefill(num_tokens)
            # With 4 warps, applying RoPE to a large tile spills registers.
            prepare = replace(prefill, num_warps=8) if prefill.block_m >= 128 else prefill
            for kernel in (
                self._kernel("store.prepare_prefill", prepare, layer),
                self._kernel("paged_attention.prefill", prefill, layer),
            ):
                launch = self._launch(kernel, prefill, layer, self._prefill_list, num_entries)
                launches.append(launch._replace(scratch={**launch.scratch, **queries}))
            if not causal:
                launches[-1] = _with_last_keys(launches[-1])
        if mode == "verify":
            tiling = self.verify(num_spans, span_tokens)
            kernel = self._kernel("paged_attention.verify", tiling, layer, CAUSAL=causal)
        else:
            tiling = self.decode
            kernel = self._kernel("paged_attention.decode", tiling, layer)
        num_entries = tiling.max_entries(num_spans)
        return [*launches, self._launch(kernel, tiling, layer, self._decode_list, num_entries)]

    def store_launches(
        self,
        layer: Layer,
        num_tokens: int,
        max_spans: int,
        mode: StepMode,
        span_tokens: int = MAX_SPAN_TOKENS,
        *,
        row_stride: int | None = None,
        key_offset: int | None = None,
    ) -> list[Launch]:
        """Return the launch that applies RoPE to a step's keys and stores them with their values.

        A token's row of "qkv" has `row_stride` items. Its keys start at `key_offset`, and its
        values follow them. Both default to the layer's own layout.
        """
        config = layer.config
        num_spans = min(num_tokens, max_spans)
        tiling = self.verify(num_spans, span_tokens) if mode == "verify" else self.decode
        num_tiles = num_entries = tiling.max_entries(num_spans)
        if mode == "mixed":
            tiling = self.prefill(num_tokens)
            num_entries += self._max_prefill_entries(num_tokens)
        # One tiling for all buckets keeps the number of compiled kernels down.
        kernel = self._kernel(
            "store.store_kv",
            replace(self.decode, tile_tokens=tiling.tile_tokens),
            layer,
            QKV_STRIDE=config.qkv_width if row_stride is None else row_stride,
            KEY_OFFSET=config.attention_width if key_offset is None else key_offset,
        )
        arguments = _cache_arguments(layer)
        arguments["tiles"] = self._decode_list
        arguments["prefill_tiles"] = self._prefill_list
        arguments["num_tiles"] = num_tiles
        return [Launch(kernel, num_entries * config.kv_heads, arguments)]

    def _max_prefill_entries(self, num_tokens: int) -> int:
        """Count the full tiles, a partly filled one for each prompt chunk, and their splits.

        A step that is padded to a large bucket may have small tiles. The large kernel takes those.
        """
        small_tiles = min(num_tokens, self._max_small_step) // self._small_prefill.tile_tokens
        full_tiles = max(small_tiles, num_tokens // self._large_prefill.tile_tokens)
        return self._small_prefill.max_entries(full_tiles + min(num_tokens // 2, MAX_CHUNKS))

    def _launch(
        self, kernel: TritonKernel, tiling: Tiling, layer: Layer, work_list: str, num_entries: int
    ) -> Launch:
        programs_per_entry = layer.config.kv_heads * tiling.num_row_groups
        num_partials = tiling.max_partials * programs_per_entry
        scratch = {
            "partials": num_partials * tiling.merge_rows * (self._block_d + 4) * 4,
            "arrivals": num_partials * 4,
        }
        arguments: Arguments = {
            **_cache_arguments(layer),
            "tiles": work_list,
            "out": "attended",
            "partials": "partials",
            "arrivals": "arrivals",
            "scale": layer.scale,
            "window": layer.window,
            "num_row_groups": tiling.num_row_groups,
        }
        if work_list == self._prefill_list:
            arguments["queries"] = "queries"
        if layer.config.sinks:
            arguments["sinks"] = "layer.sinks.weight"
        return Launch(kernel, num_entries * programs_per_entry, arguments, scratch)

    def _kernel(self, name: str, tiling: Tiling, layer: Layer, **overrides: int) -> TritonKernel:
        config = layer.config
        activations = "qkv", "queries", "out", "sinks"
        words = "tiles", "prefill_tiles", "positions", "block_tables", "arrivals", "kv_scales"
        types = {
            **dict.fromkeys(activations, POINTERS[self._dtype.name]),
            **dict.fromkeys(("key_cache", "value_cache"), self._cache_pointer),
            **dict.fromkeys(words, "*i32"),
            **dict.fromkeys(("cos_sin", "partials"), "*fp32"),
            **dict.fromkeys(("window", "num_row_groups", "num_tiles"), "i32"),
            "scale": "fp32",
        }
        constants = {
            "NUM_HEADS": config.heads,
            "NUM_KV_HEADS": config.kv_heads,
            "HEAD_DIM": config.head_dim,
            "QKV_STRIDE": config.qkv_width,
            "ROTARY_DIM": 2 * len(config.ropes[layer.rope].frequencies) if config.rope else 0,
            "SOFTCAP": config.attention_cap or 0.0,
            "SHARES_KV": config.shares_kv,
            "HAS_SINKS": config.sinks,
            "BLOCK_SIZE": BLOCK_SIZE,
            "BLOCK_M": tiling.block_m,
            "BLOCK_N": tiling.block_n,
            "BLOCK_D": self._block_d,
            "TILE_TOKENS": power_of_two(tiling.tile_tokens),
            "MERGE_ROWS": tiling.merge_rows,
            "MERGE_SPLITS": max(1, min(16, 8192 // (tiling.merge_rows * self._block_d))),
            "last_keys": None,  # As a constant, it is no argument of the compiled kernel.
            **overrides,
        }
        module, function = f"{__package__}.{name}".rsplit(".", 1)
        return TritonKernel(
            module,
            function,
            types,
            constants,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            max_registers=tiling.max_registers,
        )


def _with_last_keys(launch: Launch) -> Launch:
    kernel = launch.kernel
    constants = {name: value for name, value in kernel.constants.items() if name != "last_keys"}
    return launch._replace(
        kernel=kernel._replace(types={**kernel.types, "last_keys": "*i32"}, constants=constants),
        arguments={**launch.arguments, "last_keys": "last_keys"},
    )


def _cache_pointer(dtype: DType, kv_cache_dtype: str | None, target: Target) -> str:
    if kv_cache_dtype is None:
        return POINTERS[dtype.name]
    cache_dtype = CACHE_DTYPES[kv_cache_dtype]
    if target.capability < cache_dtype.min_capability:
        raise ArgumentError(
            f'The {target.name} has no instructions for kv_cache_dtype="{kv_cache_dtype}". Use '
            '"int8", which is as small and more accurate.'
        )
    return cache_dtype.pointer


def _cache_arguments(layer: Layer) -> Arguments:
    """Return the arguments with which a kernel finds, rotates and stores a layer's new keys."""
    arguments: Arguments = {
        "qkv": "qkv",
        "positions": "positions",
        "block_tables": "hybrid_tables" if layer.uses_hybrid_blocks else "block_tables",
        "key_cache": f"layers.{layer.owner}.keys",
        "value_cache": f"layers.{layer.owner}.values",
    }
    if layer.kv_cache_dtype:
        arguments["kv_scales"] = f"layers.{layer.owner}.kv_scales"
    if layer.config.rope:
        arguments["cos_sin"] = layer.rope
    return arguments
