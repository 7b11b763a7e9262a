"""Plans the gated delta rule: the kernels that a model and a GPU get, and each step's work lists.

A work list starts with its number of entries and its number of prompt spans. Each entry then has
ENTRY_WORDS words. A source is the state that a span starts from, and a target one that it writes.

    a short span   its first token in the step, its number of tokens, the offset of its table,
                   a guess of its position, and the source and the target at that position
    a chunk        its span's first token in the step, start, end and source,
                   then its own first position, and its target or -1

The list of chunks ends with the index of each prompt span's first chunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from trtgen.graph.builder import DType
from trtgen.kernels.compile import POINTERS, Arguments, Launch, Target, TritonKernel, power_of_two
from trtgen.kernels.delta.state import MAX_PENDING, StateLayout
from trtgen.kernels.layers import Layer
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, Span, StepMode
from trtgen.models.config import ModelConfig

HEADER_WORDS = 2
ENTRY_WORDS = 6
SHORT_SPANS = "delta_short_spans"
CHUNKS = "delta_chunks"
NO_STATE = -1
NO_GUESS = -1, NO_STATE, NO_STATE
MIN_DOT = 16  # The smallest side of a matmul in Triton.


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """The shape of one kernel's jobs and programs."""

    rows: int  # A job takes this many rows of a head's matrix, or this many tokens of a chunk.
    programs: int  # The most programs for each multiprocessor.
    num_warps: int = 4
    num_stages: int = 1
    max_registers: int | None = None


class GatedDeltaRule:
    """The planner for all recurrent layers of a model."""

    def __init__(self, config: ModelConfig, dtype: DType, target: Target) -> None:
        assert config.delta
        self._layout = StateLayout.of(config.delta)
        self._qkv_stride = config.qkv_width
        self._dtype = dtype
        self._multiprocessors = target.multiprocessors
        self._block_k = max(MIN_DOT, power_of_two(config.delta.key_dim))
        self._max_rows = max(MIN_DOT, power_of_two(config.delta.value_dim))
        self._block_d = max(self._block_k, self._max_rows)
        # 16-bit matmuls run on the tensor cores. In FP32 they need far more registers.
        is_16_bit = dtype.itemsize == 2
        self._chunk = max(MIN_DOT, min(BLOCK_SIZE if is_16_bit else 16, 8192 // self._block_d))
        num_warps = 4 if is_16_bit else 8
        self.prompt_tilings = {
            "convolve": Tiling(rows=max(1, min(16, 2048 // self._block_d)), programs=16),
            "solve": Tiling(rows=self._chunk, programs=8, num_warps=num_warps),
            "scan": Tiling(
                rows=max(MIN_DOT, min(self._max_rows, self._chunk // 2)),
                programs=2,
                num_warps=num_warps,
                num_stages=3 if is_16_bit else 1,
            ),
        }
        self.decoding_tiling = Tiling(
            rows=max(MIN_DOT, min(self._max_rows, 4096 // self._block_k)),
            programs=16,
            max_registers=128,
        )

    def input_sizes(self, max_tokens: int, max_spans: int) -> dict[str, int]:
        """Return the most int32 words that each work list has, in a step of any mode."""
        num_chunks, num_prompts = self._max_chunks_and_prompts(max_tokens)
        return {
            SHORT_SPANS: HEADER_WORDS + min(max_tokens, max_spans) * ENTRY_WORDS,
            CHUNKS: HEADER_WORDS + num_chunks * ENTRY_WORDS + num_prompts,
        }

    def plan(
        self,
        spans: Sequence[Span],
        mode: StepMode,
        longrope_offset: int,
        span_tokens: int = MAX_PENDING,
    ) -> dict[str, list[int]]:
        """Return a step's work lists. The last two arguments only concern attention."""
        short_spans: list[int] = []
        chunks: list[int] = []
        first_chunks = []
        verifies = mode == "verify"
        token = table_offset = 0
        for span in spans:
            start = span.start
            table = span.hybrid_blocks
            num_tokens = len(span.tokens)
            if verifies:
                short_spans += token, num_tokens, table_offset, *NO_GUESS
            else:
                source = table[(start - 1) // BLOCK_SIZE] if start else 0
                if num_tokens == 1:
                    short_spans += token, 1, table_offset, start, source, table[start // BLOCK_SIZE]
                else:
                    first_chunks.append(len(chunks) // ENTRY_WORDS)
                    chunks += self._chunk_entries(span, token, source)
            token += num_tokens
            table_offset += len(table)
        if chunks:
            chunks = [len(chunks) // ENTRY_WORDS, len(first_chunks), *chunks, *first_chunks]
        return {SHORT_SPANS: [len(short_spans) // ENTRY_WORDS, 0, *short_spans], CHUNKS: chunks}

    def launches(
        self,
        layer: Layer,
        num_tokens: int,
        max_spans: int,
        mode: StepMode,
        span_tokens: int = MAX_PENDING,
    ) -> list[Launch]:
        """Return a layer's launches. A span that verifies has at most MAX_PENDING tokens."""
        assert mode != "verify" or span_tokens <= MAX_PENDING
        layout = self._layout
        num_spans = min(num_tokens, max_spans)
        kernel = "verify" if mode == "verify" else "decode"
        tiling = self.decoding_tiling
        jobs = layout.value_heads * -(-layout.value_dim // tiling.rows)
        decoding = self._launch(f"decoding.{kernel}", tiling, SHORT_SPANS, num_spans, jobs)
        return [*self._prompt_launches(num_tokens), decoding] if mode == "mixed" else [decoding]

    def _chunk_entries(self, span: Span, token: int, source: int) -> list[int]:
        """A chunk has a target if it is the span's last to end in a block with that state."""
        table = span.hybrid_blocks
        end = span.start + len(span.tokens)
        words: list[int] = []
        for chunk_start in range(span.start - span.start % self._chunk, end, self._chunk):
            chunk_end = chunk_start + self._chunk
            target = table[chunk_start // BLOCK_SIZE]
            if chunk_end < end and table[chunk_end // BLOCK_SIZE] == target:
                target = NO_STATE
            words += token, span.start, end, source, chunk_start, target
        return words

    def _max_chunks_and_prompts(self, num_tokens: int) -> tuple[int, int]:
        """Each end of a prompt span may add a chunk that is not full."""
        num_prompts = min(num_tokens // 2, MAX_CHUNKS)
        return num_tokens // self._chunk + 2 * num_prompts, num_prompts

    def _prompt_launches(self, num_tokens: int) -> list[Launch]:
        layout = self._layout
        heads = layout.value_heads
        scratch = {
            "convolved": num_tokens * layout.channels * self._dtype.itemsize,
            "triangles": num_tokens * heads * 2 * self._chunk * self._dtype.itemsize,
            "decay_sums": num_tokens * heads * 4,
        }
        num_chunks, num_prompts = self._max_chunks_and_prompts(num_tokens)
        launches = []
        for kernel, num_entries, num_heads, num_rows in [
            ("convolve", num_chunks, 2 * layout.key_heads + heads, self._chunk),
            ("solve", num_chunks, heads, self._chunk),
            ("scan", num_prompts, heads, layout.value_dim),
        ]:
            tiling = self.prompt_tilings[kernel]
            jobs = num_heads * -(-num_rows // tiling.rows)
            launch = self._launch(f"chunked.{kernel}", tiling, CHUNKS, num_entries, jobs)
            arguments = launch.arguments | {name: name for name in scratch}
            launches.append(launch._replace(arguments=arguments, scratch=scratch))
        return launches

    def _launch(
        self, name: str, tiling: Tiling, work_list: str, num_entries: int, jobs_per_entry: int
    ) -> Launch:
        arguments: Arguments = {
            "qkv": "qkv",
            "gates": "gates",
            "conv_weights": "layer.convolution.weight",
            "states": "layer.states",
            "out": "attended",
            "work_list": work_list,
            "positions": "positions",
            "hybrid_tables": "hybrid_tables",
            "scale": self._layout.key_dim**-0.5,
        }
        grid = max(1, min(num_entries * jobs_per_entry, tiling.programs * self._multiprocessors))
        return Launch(self._kernel(name, tiling, jobs_per_entry), grid, arguments)

    def _kernel(self, name: str, tiling: Tiling, jobs_per_entry: int) -> TritonKernel:
        layout = self._layout
        module, function = f"{__package__}.{name}".rsplit(".", 1)
        activations = "qkv", "conv_weights", "convolved", "triangles"
        types = {
            **dict.fromkeys(activations, POINTERS[self._dtype.name]),
            **dict.fromkeys(("gates", "states", "decay_sums", "out"), "*fp32"),
            **dict.fromkeys(("work_list", "positions", "hybrid_tables"), "*i32"),
            "scale": "fp32",
        }
        constants = {
            "LAYOUT": layout,
            "QKV_STRIDE": self._qkv_stride,
            "BLOCK_SIZE": BLOCK_SIZE,
            "CHUNK": self._chunk,
            "BLOCK_K": self._block_k,
            "BLOCK_D": self._block_d,
            "BLOCK_V": tiling.rows,
            "BLOCK_T": tiling.rows,
            "JOBS": jobs_per_entry,
            # An entry's jobs divide among them the convolution's inputs that it stores.
            "CONV_ROWS": power_of_two(layout.conv_slots if function == "verify" else layout.taps),
            "CONV_COLUMNS": power_of_two(-(-layout.channels // jobs_per_entry)),
        }
        return TritonKernel(
            module,
            function,
            types,
            constants,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            max_registers=tiling.max_registers,
        )
