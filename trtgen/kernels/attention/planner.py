"""Plans paged attention: the kernels that a model and a GPU get, and each step's work lists."""

from collections.abc import Sequence
from dataclasses import replace

from trtgen.errors import ArgumentError
from trtgen.graph.builder import DType
from trtgen.kernels.attention.cache_dtypes import CACHE_DTYPES
from trtgen.kernels.attention.tilings import MAX_SPAN_TOKENS, TILE_WORDS, Tile, Tiling, Tilings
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
from trtgen.kernels.span import BLOCK_SIZE, Span, StepMode
from trtgen.models.config import ModelConfig

PREFETCH_PROGRAMS = 16  # This many programs fetch the weights that follow. See kernels/prefetch.py.


class PagedAttention:
    """The planner for all layers that have the heads of `config`."""

    def __init__(
        self, config: ModelConfig, dtype: DType, target: Target, kv_cache_dtype: str | None = None
    ) -> None:
        self._dtype = dtype
        self._prefetch_programs = PREFETCH_PROGRAMS if target.capability == HOPPER else 0
        self._cache_pointer = _cache_pointer(dtype, kv_cache_dtype, target)
        self.tilings = Tilings(config, dtype, target, quantized=kv_cache_dtype is not None)
        group = config.heads // config.kv_heads
        # Steps that verify drafts use the list of decode tiles too.
        self._decode_list = f"decode-{group}-{config.head_dim}"
        self._prefill_list = f"prefill-{group}-{config.head_dim}"

    def input_sizes(self, max_tokens: int, max_spans: int) -> dict[str, int]:
        """Return the most int32 words that each work list has, in a step of any mode."""
        return {
            self._decode_list: TILE_WORDS
            * self.tilings.decode.max_entries(min(max_tokens, max_spans)),
            self._prefill_list: TILE_WORDS * self.tilings.max_prefill_entries(max_tokens),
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
        prefill = self.tilings.prefill(step_tokens)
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
        tiling = self.tilings.verify(len(spans), span_tokens) if verifies else self.tilings.decode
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
            num_entries = self.tilings.max_prefill_entries(num_tokens)
            prefill = self.tilings.prefill(num_tokens)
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
            tiling = self.tilings.verify(num_spans, span_tokens)
            kernel = self._kernel("paged_attention.verify", tiling, layer, CAUSAL=causal)
        else:
            tiling = self.tilings.decode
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
        tiling = (
            self.tilings.verify(num_spans, span_tokens) if mode == "verify" else self.tilings.decode
        )
        num_tiles = num_entries = tiling.max_entries(num_spans)
        if mode == "mixed":
            tiling = self.tilings.prefill(num_tokens)
            num_entries += self.tilings.max_prefill_entries(num_tokens)
        # One tiling for all buckets keeps the number of compiled kernels down.
        kernel = self._kernel(
            "store.store_kv",
            replace(self.tilings.decode, tile_tokens=tiling.tile_tokens),
            layer,
            QKV_STRIDE=config.qkv_width if row_stride is None else row_stride,
            KEY_OFFSET=config.attention_width if key_offset is None else key_offset,
        )
        arguments = _cache_arguments(layer)
        arguments["tiles"] = self._decode_list
        arguments["prefill_tiles"] = self._prefill_list
        arguments["num_tiles"] = num_tiles
        return [Launch(kernel, num_entries * config.kv_heads, arguments)]

    def _launch(
        self, kernel: TritonKernel, tiling: Tiling, layer: Layer, work_list: str, num_entries: int
    ) -> Launch:
        programs_per_entry = layer.config.kv_heads * tiling.num_row_groups
        num_partials = tiling.max_partials * programs_per_entry
        scratch = {
            "partials": num_partials * tiling.merge_rows * (self.tilings.block_d + 4) * 4,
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
            "prefetch_bytes": 0,  # The executor raises this where it pays.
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
            **dict.fromkeys(("window", "num_row_groups", "num_tiles", "prefetch_bytes"), "i32"),
            **dict.fromkeys(("next_matrix", "matrices_end"), "*u8"),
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
            "BLOCK_D": self.tilings.block_d,
            "TILE_TOKENS": power_of_two(tiling.tile_tokens),
            "MERGE_ROWS": tiling.merge_rows,
            "MERGE_SPLITS": max(1, min(16, 8192 // (tiling.merge_rows * self.tilings.block_d))),
            "PREFETCH_PROGRAMS": self._prefetch_programs,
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
