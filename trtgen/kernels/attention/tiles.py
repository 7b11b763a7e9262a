"""How attention's work is cut into tiles, and the kernels that a model and a GPU get for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from trtgen.graph.builder import DType
from trtgen.kernels.compile import POINTERS, Arguments, Launch, Target, TritonKernel, power_of_two
from trtgen.kernels.layers import Layer
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, Span
from trtgen.models.config import ModelConfig

TILE_WORDS, FEW_TILES = 8, 8
WARPS, STAGES = 4, 5  # a block's number is loaded first, so this keeps two tiles of keys in flight

# Position, tokens, first token in the step, start of its block table, row of its angles.
Tile = tuple[int, int, int, int, int]
POSITION = itemgetter(0)


@dataclass(frozen=True)
class Tiling:
    """For one kernel. Tiles with many keys are split, so that a few sequences fill the GPU too."""

    rows: int
    columns: int  # keys in a turn of its loop
    kept: int  # the rows that are no padding, as a power of two
    parts: int  # all keys of a step are split into about this many, or for a few tiles twice that
    least: int  # keys that are worth a part

    def most_parts(self, tiles: int) -> int:
        """After splitting up to so many tiles."""
        return max(min(tiles, FEW_TILES) + 2 * self.parts, tiles + self.parts)

    def words(self, tiles: list[Tile]) -> list[int]:
        """Each part is a tile, its number, the number of parts, and where they keep results."""
        tiles.sort(key=POSITION, reverse=True)  # the longest start first
        wanted = self.parts * (2 if len(tiles) <= FEW_TILES else 1)
        each = max(self.least, -(-sum(map(POSITION, tiles)) // wanted))
        words: list[int] = []
        partial = 0
        for tile in tiles:
            if tile[0] <= each:
                words += tile
                words += 0, 1, 0
                continue
            parts = -(-tile[0] // each)
            for part in range(parts):
                words += (*tile, part, parts, partial)
            partial += parts
        return words


class PagedAttention:
    """For all layers with the heads of this spec."""

    def __init__(self, config: ModelConfig, dtype: DType, target: Target) -> None:
        self._spec, self._dtype = config, dtype
        self._width = max(16, power_of_two(config.head_dim))
        group = config.heads // config.kv_heads
        kept = power_of_two(group)
        # A row of 16 bits takes the tensor cores. In FP32 the products fill the registers.
        size = self._width * (1 if dtype.itemsize == 2 else 4)
        columns, rows = (max(16, min(BLOCK_SIZE, most // size)) for most in (8192, 16384))
        rows, parts = max(rows, kept), max(1, target.multiprocessors // config.kv_heads)
        self.decode = Tiling(max(16, kept), columns, kept, min(parts, 64), least=BLOCK_SIZE)
        self.prefill = Tiling(rows, columns, rows, min(parts, 32), least=512)
        self._tokens = rows // group  # in a tile of `prefill`
        self._sections = [f"{name}-{group}-{config.head_dim}" for name in ("decode", "prefill")]

    def work(self, spans: Sequence[Span], long_angles: int) -> dict[str, list[int]]:
        """Block tables lie in the order of `spans`. Long sequences have later rows of angles."""
        decode: list[Tile] = []
        prefill: list[Tile] = []
        token = table = 0
        for span in spans:
            start, count = span.start, len(span.tokens)
            angle = start + long_angles if span.long_rope else start
            if count == 1:
                decode.append((start, 1, token, table, angle))
            else:
                for n in range(0, count, self._tokens):
                    prefill.append(
                        (start + n, min(self._tokens, count - n), token + n, table, angle + n)
                    )
            token += count
            table += len(span.block_table)
        words = self.decode.words(decode), self.prefill.words(prefill) if prefill else []
        return dict(zip(self._sections, words, strict=True))

    def sections(self, tokens: int, spans: int) -> dict[str, int]:
        whole = tokens // self._tokens + min(tokens // 2, MAX_CHUNKS)
        tiles = self.decode.most_parts(min(tokens, spans)), self.prefill.most_parts(whole)
        return {name: n * TILE_WORDS for name, n in zip(self._sections, tiles, strict=True)}

    def launches(self, layer: Layer, tokens: int, spans: int, mixed: bool) -> list[Launch]:
        config, sizes, (decode, prefill) = self._spec, self.sections(tokens, spans), self._sections
        # A tile is split only if it has a part's keys, so rounding at most doubles the parts.
        parts = [(4 * t.parts * config.kv_heads, t.kept) for t in (self.decode, self.prefill)]
        scratch = {"partials": max(n * kept * (self._width + 4) * 4 for n, kept in parts)}
        scratch["arrivals"] = max(4 * n for n, _ in parts)
        scratch["queries"] = tokens * config.attention_width * self._dtype.itemsize
        arguments: Arguments = {name: name for name in ("qkv", *scratch)}
        arguments |= {name: f"layers.{layer.owner}.{name}" for name in ("keys", "values")}
        arguments |= {"out": "attended", "scale": layer.scale, "window": layer.window}
        arguments |= {"tables": "hybrid_tables" if layer.recent else "tables"}
        arguments |= {"angles": layer.rope} if config.rope else {}
        arguments |= {"sinks": "layer.sinks.weight"} if config.sinks else {}
        chunks = [("store", self.prefill, prefill), ("prefill", self.prefill, prefill)]
        return [
            Launch(
                self._kernel(name, tiling, layer),
                sizes[tiles] // TILE_WORDS * config.kv_heads,
                arguments | {"tiles": tiles},
                scratch,
            )
            for name, tiling, tiles in (*(chunks if mixed else ()), ("decode", self.decode, decode))
        ]

    def _kernel(self, name: str, tiling: Tiling, layer: Layer) -> TritonKernel:
        config, arrays = layer.config, ("qkv", "queries", "out", "keys", "values", "sinks")
        types = dict.fromkeys(arrays, POINTERS[self._dtype.name])
        types |= {"angles": "*fp32", "partials": "*fp32", "scale": "fp32", "window": "i32"}
        types |= dict.fromkeys(("tiles", "tables", "arrivals"), "*i32")
        constants = {
            "HEADS": config.heads,
            "KV_HEADS": config.kv_heads,
            "DIM": config.head_dim,
            "STRIDE": config.qkv_width,
            "ROTARY": 2 * len(config.ropes[layer.rope].frequencies) if config.rope else 0,
            "CAP": config.attention_cap or 0.0,
            "SHARED": config.shares_kv,
            "SINKS": config.sinks,
            "BLOCK": BLOCK_SIZE,
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "WIDTH": self._width,
            "TOKENS": power_of_two(self._tokens),
            "KEPT": tiling.kept,
            "MERGED": max(1, min(16, 8192 // (tiling.kept * self._width))),
        }
        return TritonKernel(f"{__package__}.paged_attention", name, types, constants, WARPS, STAGES)
