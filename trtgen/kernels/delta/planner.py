"""How the delta rule's work is cut into chunks, and the kernels that a model gets for them.

A section holds the number of chunks, the number of spans, the chunks, and each span's first chunk.
A chunk is six words. Its span gives four: the first token in the step, the start, the end, and the
block whose state it starts from. Then come its first position, and the block for its state or -1.
"""

from collections.abc import Sequence
from typing import NamedTuple

from trtgen.graph.builder import DType
from trtgen.kernels.compile import POINTERS, Arguments, Launch, Target, TritonKernel, power_of_two
from trtgen.kernels.layers import Layer
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, Span, StepMode
from trtgen.models.config import ModelConfig

HEADER, WORDS = 2, 6
SINGLES, CHUNKS = "delta_singles", "delta_chunks"


class Tiling(NamedTuple):
    """For one kernel."""

    rows: int  # in a job: of a head's matrix, or of a chunk's tokens
    programs: int  # for each multiprocessor
    warps: int = 4
    stages: int = 1


class GatedDeltaRule:
    """For all recurrent layers of a model."""

    def __init__(self, config: ModelConfig, dtype: DType, target: Target) -> None:
        assert config.delta
        self._delta, self._stride, self._dtype = config.delta, config.qkv_width, dtype
        self._multiprocessors = target.multiprocessors
        self._key_width = max(16, power_of_two(config.delta.key_dim))
        values = max(16, power_of_two(config.delta.value_dim))
        self._width = max(self._key_width, values)
        # 16 bits take the tensor cores. In FP32 the products fill the registers.
        most, warps, stages = (BLOCK_SIZE, 4, 3) if dtype.itemsize == 2 else (16, 8, 1)
        self._chunk = max(16, min(most, 8192 // self._width))
        self.tilings = {
            "convolve": Tiling(max(1, min(16, 2048 // self._width)), 16),
            "solve": Tiling(self._chunk, 8, warps),
            "scan": Tiling(max(16, min(values, self._chunk // 2)), 2, warps, stages),
            "decode": Tiling(max(1, min(values, 4096 // self._key_width)), 16),
        }

    def input_sizes(self, max_tokens: int, max_spans: int) -> dict[str, int]:
        singles, chunks, longer = self._most(max_tokens, max_spans)
        return {SINGLES: HEADER + singles * WORDS, CHUNKS: HEADER + chunks * WORDS + longer}

    def plan(
        self, spans: Sequence[Span], mode: StepMode, longrope_offset: int, span_tokens: int = 16
    ) -> dict[str, list[int]]:
        singles: list[int] = []
        chunks: list[int] = []
        openings, token, size = [], 0, self._chunk
        for span in spans:
            start, table = span.start, span.hybrid_blocks
            end = start + len(span.tokens)
            source = table[(start - 1) // BLOCK_SIZE] if start else 0
            if end == start + 1:
                singles += (token, start, end, source, start, table[start // BLOCK_SIZE])
            else:
                openings.append(len(chunks) // WORDS)
                for first in range(start - start % size, end, size):
                    is_last = first + size >= end or (first + size) % BLOCK_SIZE == 0
                    target = table[first // BLOCK_SIZE] if is_last else -1
                    chunks += (token, start, end, source, first, target)
            token += end - start
        return {
            SINGLES: [len(singles) // WORDS, 0, *singles],
            CHUNKS: [len(chunks) // WORDS, len(openings), *chunks, *openings] if chunks else [],
        }

    def launches(
        self, layer: Layer, num_tokens: int, max_spans: int, mode: StepMode, span_tokens: int = 16
    ) -> list[Launch]:
        assert mode != "verify"
        tokens, spans, mixed = num_tokens, max_spans, mode == "mixed"
        delta, heads, itemsize = self._delta, self._delta.value_heads, self._dtype.itemsize
        scratch = {"convolved": tokens * delta.channels * itemsize, "sums": tokens * heads * 4}
        scratch["triangles"] = tokens * heads * 2 * self._chunk * itemsize
        arguments: Arguments = {name: name for name in ("qkv", "gates", *scratch)}
        arguments |= {"weights": "layer.convolution.weight", "states": "layer.states"}
        arguments |= {"out": "attended", "scale": delta.key_dim**-0.5}

        def launch(name: str, section: str, most: int, heads: int, rows: int) -> Launch:
            jobs = heads * -(-rows // self.tilings[name].rows)
            grid = max(1, min(most * jobs, self.tilings[name].programs * self._multiprocessors))
            return Launch(self._kernel(name, jobs), grid, arguments | {"chunks": section}, scratch)

        singles, chunks, longer = self._most(tokens, spans)
        prompts = [
            launch("convolve", CHUNKS, chunks, 2 * delta.key_heads + heads, self._chunk),
            launch("solve", CHUNKS, chunks, heads, self._chunk),
            launch("scan", CHUNKS, longer, heads, delta.value_dim),
        ]
        return [*prompts * mixed, launch("decode", SINGLES, singles, heads, delta.value_dim)]

    def _most(self, tokens: int, spans: int) -> tuple[int, int, int]:
        """Spans of one token, chunks, and longer spans. Each end of a span may add a chunk."""
        longer = min(tokens // 2, MAX_CHUNKS)
        return min(tokens, spans), tokens // self._chunk + 2 * longer, longer

    def _kernel(self, name: str, jobs: int) -> TritonKernel:
        delta, tiling = self._delta, self.tilings[name]
        arrays = "qkv", "weights", "convolved", "triangles"
        types = dict.fromkeys(arrays, POINTERS[self._dtype.name])
        types |= dict.fromkeys(("gates", "states", "sums", "out"), "*fp32")
        types |= {"chunks": "*i32", "scale": "fp32"}
        constants = {
            "HEADS": delta.value_heads,
            "KEY_HEADS": delta.key_heads,
            "KEY_DIM": delta.key_dim,
            "VALUE_DIM": delta.value_dim,
            "TAPS": delta.taps,
            "CHANNELS": delta.channels,
            "STRIDE": self._stride,
            "STATE": delta.state_items,
            "CHUNK": self._chunk,
            "KEY_WIDTH": self._key_width,
            "WIDTH": self._width,
            "ROWS": tiling.rows,
            "JOBS": jobs,  # for each chunk, or each span
            "RING": power_of_two(delta.taps),
            "KEPT": power_of_two(-(-delta.channels // jobs)),
        }
        module = f"{__package__}.gated_delta"
        return TritonKernel(module, name, types, constants, tiling.warps, tiling.stages)
