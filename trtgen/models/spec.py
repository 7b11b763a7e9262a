"""The one decoder that every model family is a case of."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A pre-norm transformer decoder, as data.

    Manifests store these fields by name, so a new one needs a default that keeps today's maths.
    """

    vocabulary: int
    max_positions: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    activation: Activation
    attention_scales: list[float]  # what each layer multiplies its scores by
    attention_bias: bool
    mlp_bias: bool
    tied: bool  # the head shares the embedding's weights
    gated: bool = False
    rope_frequencies: list[float] | None = None  # None: positions are learned embeddings
    rope_amplitude: float = 1.0

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight of the model, by name. Matrices are [out, in]."""
        shapes: dict[str, tuple[int, ...]] = {}

        def add(module: str, *shape: int, bias: bool = False) -> None:
            shapes[f"{module}.weight"] = shape
            if bias:
                shapes[f"{module}.bias"] = shape[:1]

        qkv = (self.heads + 2 * self.kv_heads) * self.head_dim
        norm_bias = self.norm == "layer"

        add("embedding", self.vocabulary, self.hidden)
        if self.rope_frequencies is None:
            add("position_embedding", self.max_positions, self.hidden)
        for layer in (f"layers.{index}" for index in range(self.layers)):
            add(f"{layer}.attention_norm", self.hidden, bias=norm_bias)
            add(f"{layer}.qkv", qkv, self.hidden, bias=self.attention_bias)
            add(f"{layer}.out", self.hidden, self.heads * self.head_dim, bias=self.attention_bias)
            add(f"{layer}.mlp_norm", self.hidden, bias=norm_bias)
            if self.gated:
                add(f"{layer}.gate", self.intermediate, self.hidden, bias=self.mlp_bias)
            add(f"{layer}.up", self.intermediate, self.hidden, bias=self.mlp_bias)
            add(f"{layer}.down", self.hidden, self.intermediate, bias=self.mlp_bias)
        add("final_norm", self.hidden, bias=norm_bias)
        if not self.tied:
            add("head", self.vocabulary, self.hidden)
        return shapes
