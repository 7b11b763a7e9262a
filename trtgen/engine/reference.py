"""Logits that the build computes on the CPU, for checking plans against."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from trtgen.errors import TrtgenError
from trtgen.executor.cpu.prompt_logits import prompt_logits
from trtgen.graph.inputs import Precision
from trtgen.kernels.span import BLOCK_SIZE
from trtgen.models.config import ModelConfig
from trtgen.step.model import ModelWeights

MIN_TOKENS = 3 * BLOCK_SIZE  # This is enough for attention to use split-KV.
MAX_TOKENS = 1024
MAX_MULTIPLICATIONS = 2e11  # The text is as long as this allows, which takes a CPU a few seconds.
COLUMNS = 1024


class Reference(NamedTuple):
    tokens: NDArray[np.int64]
    columns: NDArray[np.int64]  # A sample of the vocabulary.
    logits: NDArray[np.float32]  # The shape is [tokens, columns].

    @classmethod
    def compute(
        cls,
        config: ModelConfig,
        precision: Precision,
        weights: dict[str, NDArray[Any]],
        max_context: int,
    ) -> Self:
        multiplications_per_token = config.active_weights + config.vocabulary * config.hidden
        affordable = max(int(MAX_MULTIPLICATIONS / multiplications_per_token), MIN_TOKENS)
        num_tokens = min(affordable, MAX_TOKENS, max_context, config.longrope_threshold)
        random = np.random.default_rng(0)
        tokens = random.integers(config.vocabulary, size=num_tokens)
        columns = random.permutation(config.vocabulary)[:COLUMNS]
        model = ModelWeights(config, precision, weights, static_shapes=False)
        logits = prompt_logits(model, tokens.tolist())
        if not np.isfinite(logits).all():
            raise TrtgenError(
                f"The model's logits are not finite in {precision.dtype}. "
                "Build with bfloat16 or float32."
            )
        return cls(tokens, columns, np.ascontiguousarray(logits[:, columns]))

    def measure_w8a8_error(
        self, config: ModelConfig, precision: Precision, weights: dict[str, NDArray[Any]]
    ) -> float:
        """Return the relative error of the logits that quantizing the activations causes.

        As in the check at load, the worst positions are left out: a hundredth of them, or half in
        an MoE model. No reference can repeat this error, as any tiny difference in an activation
        changes how it is rounded.
        """
        if not precision.quantizes_activations:
            return 0.0
        model = ModelWeights(config, precision, weights, static_shapes=False)
        logits = prompt_logits(model, self.tokens.tolist(), w8a8=True)[:, self.columns]
        errors = np.std(logits - self.logits, axis=1) / np.std(self.logits, axis=1).clip(min=1e-6)
        return float(np.quantile(errors, 0.5 if config.experts else 0.99))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            return cls(**load(content))
        except SafetensorError as error:
            raise ValueError(f"the reference values: {error}") from error

    def to_bytes(self) -> bytes:
        return save(self._asdict())
