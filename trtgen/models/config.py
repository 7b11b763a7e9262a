"""`ModelConfig`, which describes the architecture of every model family with one set of fields.

Engine folders store these fields by name, so the names cannot change. The comments give the names
that transformers uses for them.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
Block = Literal[
    "pre_norm",  # x + f(norm(x)), for attention and then for the MLP
    "post_norm",  # norm(x + f(x))
    "sandwich",  # x + norm(f(norm(x)))
    "output_norm",  # x + norm(f(x))
    "parallel",  # As pre_norm, but attention and the MLP read the same x.
]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings, with any scaling already applied."""

    frequencies: list[float]  # inv_freq: radians per position, for each rotated pair of dimensions
    amplitude: float = 1.0  # attention_factor: multiplies cos and sin
    # LongRoPE: in a sequence of more than `threshold` tokens, all positions use `long_frequencies`.
    threshold: int | None = None
    long_frequencies: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts (MoE): gated MLPs, of which a router picks the top k for each token.

    The routing weights are a softmax of the router's logits. If the layer also has a dense MLP,
    that MLP is its shared expert.
    """

    count: int  # num_experts
    chosen: int  # num_experts_per_tok, the k of top-k
    intermediate: int  # moe_intermediate_size
    renormalized: bool = True  # norm_topk_prob: a token's k routing weights add up to 1
    bias: bool = False  # The experts and the router have biases.
    limit: float | None = None  # swiglu_limit: gate and up are clamped to it, and 1 is added to up
    scaled: bool = False  # Each expert has a learned factor on its routing weight.
    shared_gate: bool = False  # The shared expert's output is gated by a sigmoid of the input.
    # The router, the routed experts and the shared one have separate norms.
    own_norms: bool = False


@dataclass(frozen=True, kw_only=True)
class Delta:
    """Gated DeltaNet, a linear attention: a short convolution, and then the gated delta rule.

    Such a layer keeps a recurrent state and no KV cache.
    """

    key_heads: int  # linear_num_key_heads
    value_heads: int  # linear_num_value_heads
    key_dim: int  # linear_key_head_dim
    value_dim: int  # linear_value_head_dim
    taps: int  # linear_conv_kernel_dim

    @property
    def channels(self) -> int:
        """The width of the convolution, which runs over the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture of a decoder-only transformer.

    Older manifests lack newer fields, so a new field needs a default that changes no arithmetic.
    """

    vocabulary: int  # vocab_size
    max_positions: int  # max_position_embeddings, extended by YaRN's factor
    layers: int  # num_hidden_layers
    hidden: int  # hidden_size
    tied: bool  # tie_word_embeddings
    embedding_width: int | None = None  # OPT's word_embed_proj_dim, if it differs from `hidden`.
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # final_logit_softcapping: x becomes cap * tanh(x / cap)

    block: Block = "pre_norm"  # Where a layer has its norms and residual additions.
    norm: Literal["layer", "rms"]  # LayerNorm or RMSNorm
    norm_epsilon: float
    norm_gain: Literal["weight", "one_plus_weight", "none"] = "weight"  # What a norm multiplies by.
    final_norm: bool = True

    heads: int  # num_attention_heads
    kv_heads: int  # num_key_value_heads
    head_dim: int
    attention_scales: list[float]  # The softmax scale of each layer, usually head_dim ** -0.5.
    attention_cap: float | None = None  # attn_logit_softcapping
    qk_norm: bool = False  # The queries and keys have a norm over each head.
    qk_norm_across_heads: bool = False  # That norm covers all heads at once, as in OLMo 2.
    value_norm: bool = False  # The values have a norm without a gain over each head.
    keys_as_values: bool = False  # attention_k_eq_v: one projection gives both, before their norms
    # The layer has no keys and values of its own. It reads the KV cache of the last layer that has
    # one, among the layers with the same window.
    shares_kv: bool = False
    sinks: bool = False  # attention sinks: each head's softmax has a learned score without a value
    output_gate: bool = False  # attention's output is gated by a sigmoid of further rows of `qkv`
    # llama_4_scaling_beta: queries are scaled by 1 + growth * log(1 + position // period).
    query_growth: float = 0
    query_period: int = 1
    qkv_bias: bool = False
    out_bias: bool = False
    rope: Rope | None = None  # None means learned position embeddings.
    # The number of positions that a query sees, including its own.
    sliding_window: int | None = None
    sliding_layers: list[int] = field(default_factory=list)  # The layers that have that window.
    sliding_rope: Rope | None = None  # The RoPE of those layers, if it differs.

    recurrent: bool = False  # The layer has `delta` in place of attention.
    delta: Delta | None = None

    intermediate: int  # intermediate_size of the dense MLP; 0 if the layer has only routed experts
    activation: Activation
    gated: bool = False  # The MLP computes activation(gate) * up, as in SwiGLU.
    mlp_bias: bool = False
    sparse: bool = False  # The layer has `experts`.
    experts: Experts | None = None

    layer_input: int = 0  # hidden_size_per_layer_input: the width of Gemma 4's per-layer embedding
    layer_scale: bool = False  # The layer's output has a learned factor.

    # The fields above that differ between layers, each with its value in every layer.
    by_layer: dict[str, list[int | bool]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        classes = {"rope": Rope, "sliding_rope": Rope, "delta": Delta, "experts": Experts}
        nested = {name: kind(**fields[name]) for name, kind in classes.items() if fields.get(name)}
        return cls(**fields | nested)

    def layer(self, index: int) -> Self:
        """Return the config of one layer, in which each field of `by_layer` has its value there."""
        values: dict[str, Any] = {name: each[index] for name, each in self.by_layer.items()}
        return replace(self, by_layer={}, **values)

    @property
    def each_layer(self) -> list[Self]:
        return [self.layer(index) for index in range(self.layers)]

    @property
    def ropes(self) -> dict[str, Rope]:
        named = {"rope": self.rope, "sliding_rope": self.sliding_rope}
        return {name: rope for name, rope in named.items() if rope}

    @property
    def longrope_threshold(self) -> int:
        """The length past which LongRoPE changes all positions, or else `max_positions`."""
        thresholds = [rope.threshold for rope in self.ropes.values() if rope.threshold]
        return min([self.max_positions, *thresholds])

    # The next three properties are for the config of one layer.

    @property
    def attention_width(self) -> int:
        """The size of one token's output from attention or from the delta rule."""
        if self.recurrent and self.delta:
            return self.delta.value_heads * self.delta.value_dim
        return self.heads * self.head_dim

    @property
    def qkv_parts(self) -> dict[str, int]:
        """The parts of the matrix `qkv` in their order, each with its number of rows."""
        if self.recurrent and self.delta:
            return {"channels": self.delta.channels, "gate": self.attention_width}
        parts = {"query": self.attention_width}
        if not self.shares_kv:
            parts["key"] = self.kv_heads * self.head_dim
            if not self.keys_as_values:
                parts["value"] = parts["key"]
        if self.output_gate:
            parts["gate"] = self.attention_width
        return parts

    @property
    def qkv_width(self) -> int:
        """The size of one token's input to attention. Keys that serve as values count twice."""
        parts = self.qkv_parts
        copied_keys = parts.get("key", 0) if self.keys_as_values else 0
        return sum(parts.values()) + copied_keys

    @property
    def active_weights(self) -> int:
        """The number of the layers' weights that one token uses. Only its top-k experts count."""
        active_fraction = self.experts.chosen / self.experts.count if self.experts else 1
        total = 0.0
        for name, shape in self.weight_shapes().items():
            if name.startswith("layers.") and "embedding" not in name:
                total += math.prod(shape) * (active_fraction if ".experts_" in name else 1)
        return round(total)

    def weight_shapes(self) -> Shapes:
        """List every weight of the model by name. Matrices are [out_features, in_features].

        The order decides the layout of an engine's weights file, so it must not change.
        """
        width = self.embedding_width or self.hidden
        shapes = _module("embedding", self.vocabulary, width)
        if self.embedding_width:
            shapes |= _module("project_in", self.hidden, width)
            shapes |= _module("project_out", width, self.hidden)
        if self.rope is None:
            shapes |= _module("position_embedding", self.max_positions, self.hidden)
        for index, layer in enumerate(self.each_layer):
            in_layer = layer._block_shapes() | layer._attention_shapes() | layer._mlp_shapes()
            shapes |= {f"layers.{index}.{name}": shape for name, shape in in_layer.items()}
        if self.final_norm:
            shapes |= self._norms(self.hidden, "final_norm")
        if not self.tied:
            shapes |= _module("head", self.vocabulary, width)
        return shapes

    def _block_shapes(self) -> Shapes:
        shapes = Shapes()
        if self.block != "output_norm":
            shapes |= self._norms(self.hidden, "attention_norm", "mlp_norm")
        if self.block in ("sandwich", "output_norm"):
            shapes |= self._norms(self.hidden, "attention_output_norm", "mlp_output_norm")
        if width := self.layer_input:
            shapes |= _module("input_embedding", self.vocabulary, width)
            shapes |= _module("input_projection", width, self.hidden)
            shapes |= self._norms(width, "input_norm")
            shapes |= _module("input_gate", width, self.hidden)
            shapes |= _module("input_out", self.hidden, width)
            shapes |= self._norms(self.hidden, "input_output_norm")
        if self.layer_scale:
            shapes |= _module("scale", 1)
        return shapes

    def _attention_shapes(self) -> Shapes:
        shapes = Shapes()
        parts = self.qkv_parts
        if self.recurrent and (delta := self.delta):
            # The tap of the newest input comes last.
            shapes |= _module("convolution", delta.taps, delta.channels)
            # The rows for beta come first, and then those for the decay.
            shapes |= _module("delta_gates", 2 * delta.value_heads, self.hidden)
            shapes |= _module("decay", delta.value_heads, bias=True)  # A_log and dt_bias
            shapes |= _module("delta_norm", delta.value_dim)  # Its gain is always the weight.
        else:
            for part in ("query", "key"):
                if self.qk_norm and part in parts:
                    size = parts[part] if self.qk_norm_across_heads else self.head_dim
                    shapes |= self._norms(size, f"{part}_norm")
            if self.sinks:
                shapes |= _module("sinks", self.heads)
        shapes |= _module("qkv", sum(parts.values()), self.hidden, bias=self.qkv_bias)
        return shapes | _module("out", self.hidden, self.attention_width, bias=self.out_bias)

    def _mlp_shapes(self) -> Shapes:
        shapes = Shapes()
        if self.intermediate:
            if self.gated:
                shapes |= _module("gate", self.intermediate, self.hidden, bias=self.mlp_bias)
            shapes |= _module("up", self.intermediate, self.hidden, bias=self.mlp_bias)
            shapes |= _module("down", self.hidden, self.intermediate, bias=self.mlp_bias)
        if self.sparse and self.experts:
            shapes |= self._moe_shapes(self.experts)
        return shapes

    def _moe_shapes(self, experts: Experts) -> Shapes:
        """List the weights of an MoE layer.

        The experts are stacked by rows. Within an expert, the gate's rows come before up's.
        """
        hidden = self.hidden
        width = experts.intermediate
        shapes = _module("router", experts.count, hidden, bias=experts.bias)
        shapes |= _module("experts_gate_up", experts.count * 2 * width, hidden, bias=experts.bias)
        shapes |= _module("experts_down", experts.count * hidden, width, bias=experts.bias)
        if experts.scaled:
            shapes |= _module("experts_scale", experts.count)
        if experts.shared_gate:
            shapes |= _module("shared_gate", hidden)
        if experts.own_norms:
            shapes |= self._norms(hidden, "router_norm", "experts_norm")
            shapes |= self._norms(hidden, "experts_output_norm", "shared_output_norm")
        return shapes

    def _norms(self, size: int, *modules: str) -> Shapes:
        shapes = Shapes()
        if self.norm_gain != "none":
            for module in modules:
                shapes |= _module(module, size, bias=self.norm == "layer")
        return shapes


def _module(name: str, *shape: int, bias: bool = False) -> Shapes:
    shapes = {f"{name}.weight": shape}
    if bias:
        shapes[f"{name}.bias"] = shape[:1]
    return shapes
