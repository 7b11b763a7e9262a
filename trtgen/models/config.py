"""The one decoder that every model family is a case of."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
Block = Literal[
    "pre_norm",  # x + f(norm(x)), for attention and then for the MLP
    "post_norm",  # norm(x + f(x))
    "sandwich",  # x + norm(f(norm(x)))
    "output_norm",  # x + norm(f(x))
    "parallel",  # as pre_norm, but attention and the MLP read the same x
]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Rope:
    frequencies: list[float]  # radians per position, for each pair of dimensions that turns
    amplitude: float = 1.0
    # In a sequence of more than `threshold` tokens, all positions turn by the long frequencies.
    threshold: int | None = None
    long_frequencies: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Gated MLPs, of which a router chooses a few for each token. A softmax gives their shares."""

    count: int
    chosen: int
    intermediate: int
    renormalized: bool = True  # the shares of the chosen ones add up to 1
    bias: bool = False  # in the router too
    limit: float | None = None  # gate and up are clamped to it, and up is then raised by 1
    scaled: bool = False  # each expert's share has a learned factor
    # An MLP beside them is a shared expert.
    shared_gate: bool = False  # a sigmoid of the input weighs it
    own_norms: bool = False  # the router, the experts and it are each normed apart


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The gated delta rule, after a short convolution. It keeps a state and no KV cache."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """The queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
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
    qk_norm_across_heads: bool = False  # or over all queries, and over all keys
    value_norm: bool = False  # over each head, without a gain
    keys_as_values: bool = False  # one matrix gives both, before their norms
    shares_kv: bool = False  # it reads the KV cache of the last layer that has one and its window
    sinks: bool = False  # each head's softmax has one more score, a learned one without a value
    output_gate: bool = False  # a sigmoid of further rows of `qkv` weighs attention's result
    query_growth: float = 0  # queries are scaled by 1 + this * log(1 + position // query_period)
    query_period: int = 1
    qkv_bias: bool = False
    out_bias: bool = False
    rope: Rope | None = None  # None: positions are learned embeddings
    sliding_window: int | None = None  # the positions that a query sees, with its own,
    sliding_layers: list[int] = field(default_factory=list)  # in these layers,
    sliding_rope: Rope | None = None  # which may have a rotation of their own

    recurrent: bool = False  # `delta` takes the place of attention
    delta: Delta | None = None

    intermediate: int  # 0 if there are only experts
    activation: Activation
    gated: bool = False
    mlp_bias: bool = False
    sparse: bool = False  # it has `experts`
    experts: Experts | None = None

    layer_input: int = 0  # the width of a further embedding of the token, which a layer gates in
    layer_scale: bool = False  # a learned factor on a layer's output

    # The fields above that differ between layers, with the value for each. See `layer`.
    by_layer: dict[str, list[int | bool]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        kinds = {"rope": Rope, "sliding_rope": Rope, "delta": Delta, "experts": Experts}
        parts = {name: kind(**fields[name]) for name, kind in kinds.items() if fields.get(name)}
        return cls(**fields | parts)

    def layer(self, index: int) -> Self:
        """The spec with the values of one layer."""
        own: dict[str, Any] = {name: values[index] for name, values in self.by_layer.items()}
        return replace(self, by_layer={}, **own)

    @property
    def each_layer(self) -> list[Self]:
        return [self.layer(index) for index in range(self.layers)]

    @property
    def ropes(self) -> dict[str, Rope]:
        named = {"rope": self.rope, "sliding_rope": self.sliding_rope}
        return {name: rope for name, rope in named.items() if rope}

    @property
    def longrope_threshold(self) -> int:
        """Up to this length, what a token computes does not depend on how many follow it."""
        return min([self.max_positions, *(r.threshold for r in self.ropes.values() if r.threshold)])

    @property
    def attention_width(self) -> int:
        """Of a layer: the size of a token's result from attention or from the delta rule."""
        if self.recurrent and self.delta:
            return self.delta.value_heads * self.delta.value_dim
        return self.heads * self.head_dim

    @property
    def qkv_parts(self) -> dict[str, int]:
        """Of a layer: the rows of its matrix `qkv`, in order."""
        if self.recurrent and self.delta:
            return {"channels": self.delta.channels, "gate": self.attention_width}
        keys = 0 if self.shares_kv else self.kv_heads * self.head_dim
        parts = {
            "query": self.attention_width,
            "key": keys,
            "value": keys * (not self.keys_as_values),
        }
        parts["gate"] = self.attention_width * self.output_gate
        return {name: rows for name, rows in parts.items() if rows}

    @property
    def qkv_width(self) -> int:
        """Of a layer: what attention gets for a token. Keys that serve as values come twice."""
        parts = self.qkv_parts
        return sum(parts.values()) + parts.get("key", 0) * self.keys_as_values

    @property
    def active_weights(self) -> int:
        """How many of the layers' weights a token meets."""
        share, count = self.experts.chosen / self.experts.count if self.experts else 1, 0.0
        for name, shape in self.weight_shapes().items():
            if name.startswith("layers.") and "embedding" not in name:
                count += math.prod(shape) * (share if ".experts_" in name else 1)
        return round(count)

    def weight_shapes(self) -> Shapes:
        """Every weight of the model, by name. Matrices are [out, in]."""
        hidden, width = self.hidden, self.embedding_width or self.hidden
        shapes = _module("embedding", self.vocabulary, width)
        if self.embedding_width:
            shapes |= _module("project_in", hidden, width) | _module("project_out", width, hidden)
        if self.rope is None:
            shapes |= _module("position_embedding", self.max_positions, hidden)
        for index, layer in enumerate(self.each_layer):
            own = layer._block_shapes() | layer._mixer_shapes() | layer._mlp_shapes()
            shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
        if self.final_norm:
            shapes |= self._norms(hidden, "final_norm")
        if not self.tied:
            shapes |= _module("head", self.vocabulary, width)
        return shapes

    def _block_shapes(self) -> Shapes:
        shapes, hidden = Shapes(), self.hidden
        if self.block != "output_norm":
            shapes |= self._norms(hidden, "attention_norm", "mlp_norm")
        if self.block in ("sandwich", "output_norm"):
            shapes |= self._norms(hidden, "attention_output_norm", "mlp_output_norm")
        if width := self.layer_input:
            shapes |= _module("input_embedding", self.vocabulary, width)
            shapes |= _module("input_projection", width, hidden) | self._norms(width, "input_norm")
            shapes |= _module("input_gate", width, hidden) | _module("input_out", hidden, width)
            shapes |= self._norms(hidden, "input_output_norm")
        return shapes | (_module("scale", 1) if self.layer_scale else {})

    def _mixer_shapes(self) -> Shapes:
        shapes, parts = Shapes(), self.qkv_parts
        if self.recurrent and (delta := self.delta):
            shapes |= _module("convolution", delta.taps, delta.channels)  # the newest input last
            shapes |= _module("delta_gates", 2 * delta.value_heads, self.hidden)  # beta, then decay
            shapes |= _module("decay", delta.value_heads, bias=True)  # A_log and dt_bias
            shapes |= _module("delta_norm", delta.value_dim)  # its gain is always the weight
        else:
            for part in (part for part in ("query", "key") if self.qk_norm and part in parts):
                size = parts[part] if self.qk_norm_across_heads else self.head_dim
                shapes |= self._norms(size, f"{part}_norm")
            shapes |= _module("sinks", self.heads) if self.sinks else {}
        shapes |= _module("qkv", sum(parts.values()), self.hidden, bias=self.qkv_bias)
        return shapes | _module("out", self.hidden, self.attention_width, bias=self.out_bias)

    def _mlp_shapes(self) -> Shapes:
        shapes, hidden = Shapes(), self.hidden
        if width := self.intermediate:
            for module in ("gate", "up") if self.gated else ("up",):
                shapes |= _module(module, width, hidden, bias=self.mlp_bias)
            shapes |= _module("down", hidden, width, bias=self.mlp_bias)
        if self.sparse and (experts := self.experts):
            count, width, bias = experts.count, experts.intermediate, experts.bias
            shapes |= _module("router", count, hidden, bias=bias)
            # One expert after another. The rows of its gate come before those of its `up`.
            shapes |= _module("experts_gate_up", count * 2 * width, hidden, bias=bias)
            shapes |= _module("experts_down", count * hidden, width, bias=bias)
            shapes |= _module("experts_scale", count) if experts.scaled else {}
            shapes |= _module("shared_gate", hidden) if experts.shared_gate else {}
            if experts.own_norms:
                own = "router_norm", "experts_norm", "experts_output_norm", "shared_output_norm"
                shapes |= self._norms(hidden, *own)
        return shapes

    def _norms(self, size: int, *modules: str) -> Shapes:
        shapes = Shapes()
        for module in () if self.norm_gain == "none" else modules:
            shapes |= _module(module, size, bias=self.norm == "layer")
        return shapes


def _module(name: str, *shape: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})
