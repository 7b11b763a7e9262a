"""Logits that the build computes on the CPU, for checking plans against."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from trtgen.engine.cpu_decoder import CpuDecoder
from trtgen.errors import TrtgenError
from trtgen.graph.inputs import Precision
from trtgen.kernels.span import BLOCK_SIZE, Span, blocks_for, own_blocks, state_table
from trtgen.models.config import ModelConfig

MIN_TOKENS, MAX_TOKENS = 3 * BLOCK_SIZE, 1024  # enough for attention to split its keys
MULTIPLICATIONS = 2e11  # the text is as long as this allows: a few seconds of a CPU's work
COLUMNS = 1024


class Reference(NamedTuple):
    tokens: NDArray[np.int64]
    columns: NDArray[np.int64]  # a sample of the vocabulary
    logits: NDArray[np.float32]  # [tokens, columns]

    @classmethod
    def compute(
        cls,
        config: ModelConfig,
        precision: Precision,
        weights: dict[str, NDArray[Any]],
        max_context: int,
    ) -> Self:
        affordable = int(
            MULTIPLICATIONS / (config.active_weights + config.vocabulary * config.hidden)
        )
        count = min(max(affordable, MIN_TOKENS), MAX_TOKENS, max_context, config.longrope_threshold)
        random = np.random.default_rng(0)
        tokens = random.integers(config.vocabulary, size=count)
        columns = random.permutation(config.vocabulary)[:COLUMNS]
        span = Span(tokens.tolist(), 0, own_blocks(count), num_samples=count)
        blocks = num_hybrid_blocks = blocks_for(count)
        if config.delta:  # states are large
            span.hybrid_table, num_hybrid_blocks = state_table(blocks, {count: 0}), 1
        logits = CpuDecoder(config, precision, weights, count, blocks, num_hybrid_blocks).forward(
            [span]
        )
        if not np.isfinite(logits).all():
            raise TrtgenError(
                f"The model's logits are not finite in {precision.dtype}. "
                "Build with bfloat16 or float32."
            )
        return cls(tokens, columns, np.ascontiguousarray(logits[:, columns]))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            return cls(**load(content))
        except SafetensorError as error:
            raise ValueError(f"the reference values: {error}") from error

    def to_bytes(self) -> bytes:
        return save(self._asdict())
