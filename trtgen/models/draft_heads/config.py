"""A draft head, as data."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from trtgen.models.config import ModelConfig, Shapes

Method = Literal["dflash", "eagle3", "mtp"]


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """DFlash 2's causal convolution over a block, before and after attention and the MLP.

    Its kernel is a learned one for each channel, plus one that each token computes for each group.
    """

    num_taps: int
    group_size: int


@dataclass(frozen=True, kw_only=True)
class Selector:
    """DFlash 2's choice among a position's best tokens, by how well each follows the one before."""

    rank: int
    top_k: int


@dataclass(frozen=True, kw_only=True)
class DraftHeadConfig(ModelConfig):
    """The architecture of a draft head.

    The inherited fields describe the head's own layers, and `vocabulary` is its LM head's.
    """

    method: Method
    max_drafts: int | None = None  # A DFlash head was trained for blocks of one more token.

    # The head reads the outputs of these layers of the target, which are its "states". The
    # embedding counts as layer -1.
    target_layers: list[int]
    target_hidden: int
    target_vocabulary: int
    reads_final_norm: bool = False  # The last layer's output passes the target's final norm first.
    states_norm: Literal["joint", "each"] | None = None  # A norm of the states, before `fc`.

    own_embedding: bool = False  # Otherwise the head uses the target's.
    # The target's id for each token of the head's vocabulary, unless the two are the same.
    target_ids: list[int] | None = None

    # Only for DFlash.
    mask_token: int = 0
    causal_layers: list[int] = field(default_factory=list)  # In the others a block sees all of it.
    convolution: Convolution | None = None
    selector: Selector | None = None

    # Only for EAGLE-3 and MTP.
    norm_before_residual: bool = False  # The residual stream starts from the normed hidden state.
    feeds_normed: bool = False  # The next pass gets this one's output after the final norm.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        kinds = {"convolution": Convolution, "selector": Selector}
        parts = {name: kind(**fields[name]) for name, kind in kinds.items() if fields.get(name)}
        return super().from_json(fields | parts)

    @property
    def context_kv_width(self) -> int:
        """The keys and then the values of each layer in turn, for one token of the context."""
        return self.layers * 2 * self.kv_heads * self.head_dim

    def weight_shapes(self) -> Shapes:
        shapes = super().weight_shapes()
        if self.own_embedding:
            shapes["embedding.weight"] = (self.target_vocabulary, self.hidden)
        else:
            del shapes["embedding.weight"]

        states_width = len(self.target_layers) * self.target_hidden
        shapes["fc.weight"] = (self.hidden, states_width)
        shapes["hidden_norm.weight"] = (self.hidden,)
        if self.states_norm:
            shapes["states_norm.weight"] = (states_width,)
        if self.method == "eagle3":
            # Attention reads the token's embedding beside the hidden state.
            shapes["layers.0.qkv.weight"] = (self.qkv_width, 2 * self.hidden)
        if self.method == "mtp":
            shapes["fc.weight"] = (self.hidden, 2 * self.hidden)
            shapes["embedding_norm.weight"] = (self.hidden,)
        context_shapes = self._context_shapes(num_columns=shapes["layers.0.qkv.weight"][1])
        return shapes | context_shapes | self._convolution_shapes() | self._selector_shapes()

    def _context_shapes(self, num_columns: int) -> Shapes:
        """List the weights that turn the target's states into the head's keys and values.

        They copy all layers' key and value projections, so that one matmul fills the cache.
        """
        shapes: Shapes = {"context_kv.weight": (self.context_kv_width, num_columns)}
        if self.qkv_bias:
            shapes["context_kv.bias"] = (self.context_kv_width,)
        if self.qk_norm:
            shapes["context_key_norm.weight"] = (self.layers * self.head_dim,)
        return shapes

    def _convolution_shapes(self) -> Shapes:
        if not self.convolution:
            return {}
        num_taps = 2 * self.convolution.num_taps  # Those before a branch, and those after it.
        num_groups = self.hidden // self.convolution.group_size
        shapes = Shapes()
        for index in range(self.layers):
            for branch in ("attention", "mlp"):
                module = f"layers.{index}.{branch}_conv"
                shapes[f"{module}.weight"] = (num_taps * self.hidden,)
                shapes[f"{module}_projection.weight"] = (num_taps * num_groups, self.hidden)
        return shapes

    def _selector_shapes(self) -> Shapes:
        if not self.selector:
            return {}
        return {
            "selector_projection.weight": (self.selector.rank, self.hidden),
            "predecessor_codebook.weight": (self.target_vocabulary, self.selector.rank),
            "successor_codebook.weight": (self.target_vocabulary, self.selector.rank),
        }
