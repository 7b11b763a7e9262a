"""The one decoder that every model family is a case of."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Block = Literal[
    "pre_norm",  # x + f(norm(x)), for attention and then for the MLP
    "post_norm",  # norm(x + f(x))
    "sandwich",  # x + norm(f(norm(x)))
    "parallel",  # as pre_norm, but attention and the MLP read the same x
]


@dataclass(frozen=True)
class Rope:
    frequencies: list[float]  # radians per position, for each pair of dimensions that turns
    amplitude: float = 1.0
    # In a sequence of more than `threshold` tokens, all positions turn by the long frequencies.
    threshold: int | None = None
    long_frequencies: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A transformer decoder, as data.

    Manifests store these fields by name, so a new one needs a default that keeps today's maths.
    """

    vocabulary: int
    max_positions: int
    layers: int
    hidden: int
    tied: bool  # the head shares the embedding's weights
    embedding_width: int | None = None  # if it is not `hidden`, projections lie between the two
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # a cap c turns x into c * tanh(x / c)

    block: Block = "pre_norm"
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    norm_gain: Literal["weight", "one_plus_weight", "none"] = "weight"
    final_norm: bool = True

    heads: int
    kv_heads: int
    head_dim: int
    attention_scales: list[float]  # what each layer multiplies its scores by
    attention_cap: float | None = None
    qk_norm: bool = False  # a norm over each head of the queries and keys
    qkv_bias: bool = False
    out_bias: bool = False
    rope: Rope | None = None  # None: positions are learned embeddings
    sliding_window: int | None = None  # the positions that a query sees, with its own,
    sliding_layers: list[int] = field(default_factory=list)  # in these layers,
    sliding_rope: Rope | None = None  # which may have a rotation of their own

    intermediate: int
    activation: Activation
    gated: bool = False
    mlp_bias: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        ropes: dict[str, Any] = {
            name: Rope(**fields[name]) for name in ("rope", "sliding_rope") if fields[name]
        }
        return cls(**fields | ropes)

    @property
    def ropes(self) -> dict[str, Rope]:
        named = {"rope": self.rope, "sliding_rope": self.sliding_rope}
        return {name: rope for name, rope in named.items() if rope}

    @property
    def stable_length(self) -> int:
        """Up to this length, what a token computes does not depend on how many follow it."""
        return min([self.max_positions, *(r.threshold for r in self.ropes.values() if r.threshold)])

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight of the model, by name. Matrices are [out, in]."""
        shapes: dict[str, tuple[int, ...]] = {}

        def add(module: str, *shape: int, bias: bool = False) -> None:
            shapes[f"{module}.weight"] = shape
            if bias:
                shapes[f"{module}.bias"] = shape[:1]

        def add_norms(size: int, *modules: str) -> None:
            for module in () if self.norm_gain == "none" else modules:
                add(module, size, bias=self.norm == "layer")

        hidden, width = self.hidden, self.embedding_width or self.hidden
        qkv = (self.heads + 2 * self.kv_heads) * self.head_dim

        add("embedding", self.vocabulary, width)
        if self.embedding_width:
            add("project_in", hidden, width)
            add("project_out", width, hidden)
        if self.rope is None:
            add("position_embedding", self.max_positions, hidden)
        for layer in (f"layers.{index}" for index in range(self.layers)):
            add_norms(hidden, f"{layer}.attention_norm", f"{layer}.mlp_norm")
            if self.block == "sandwich":
                add_norms(hidden, f"{layer}.attention_output_norm", f"{layer}.mlp_output_norm")
            if self.qk_norm:
                add_norms(self.head_dim, f"{layer}.query_norm", f"{layer}.key_norm")
            add(f"{layer}.qkv", qkv, hidden, bias=self.qkv_bias)
            add(f"{layer}.out", hidden, self.heads * self.head_dim, bias=self.out_bias)
            if self.gated:
                add(f"{layer}.gate", self.intermediate, hidden, bias=self.mlp_bias)
            add(f"{layer}.up", self.intermediate, hidden, bias=self.mlp_bias)
            add(f"{layer}.down", hidden, self.intermediate, bias=self.mlp_bias)
        if self.final_norm:
            add_norms(hidden, "final_norm")
        if not self.tied:
            add("head", self.vocabulary, width)
        return shapes
