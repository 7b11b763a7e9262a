"""`EncoderConfig`, which describes every family's vision encoder with one set of fields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trtgen.models.config import Activation

Shapes = dict[str, tuple[int, ...]]

CHANNELS = 3
MAX_PATCHES = 16384  # An image that would have more patches is scaled down.


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """A vision transformer, how images reach it, and how the decoder takes its features.

    Manifests store these fields by name, so a new one needs a default that keeps today's maths.
    """

    # This picks transformers' image processor, and the text that stands around an image's tokens.
    processor: Literal["gemma3", "gemma4", "idefics3", "qwen"]
    processor_settings: dict[str, Any]
    image_token: int  # The prompt has this id wherever a row of features takes its place.
    start_token: int | None = None  # These two stand around an image, except in Idefics3.
    end_token: int | None = None

    patch_size: int
    max_patches: int  # The most patches of a crop, which is what attention spans.
    fixed_size: bool = False  # Every crop has `max_patches` patches, or nearly as many.
    # A channel's byte x reaches the first matrix as x * scale + shift.
    pixel_scale: list[float]
    pixel_shift: list[float]
    num_positions: int  # The rows of the table of position embeddings.
    # RoPE rotates by a patch's row with these frequencies, and then by its column with the same.
    rope_frequencies: list[float] = field(default_factory=list)

    layers: int
    hidden: int
    heads: int
    head_dim: int
    attention_scale: float
    intermediate: int
    activation: Activation
    gated: bool = False
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float
    bias: bool = True
    qkv_norm: bool = False  # A norm over each head of the queries, the keys and the values.
    sandwich: bool = False  # The results of attention and of the MLP are normed too.
    clipped: bool = False  # Each matrix of a layer has limits for its inputs and its outputs.

    final_norm: bool = True
    merge_size: int  # A square of patches with this side becomes one token.
    # The square's patches are joined for an MLP or for one matrix, or they are averaged and normed.
    merger: Literal["mlp", "linear", "average"]
    standardized: bool = False  # The checkpoint has a bias and a scale for the average.
    output_size: int
    # The outputs of these layers get mergers too, and are added to the decoder's first layers.
    deepstack_layers: list[int] = field(default_factory=list)

    # With M-RoPE, this is the axis that each of the decoder's RoPE frequencies follows. Axis 0 is
    # the image's position in the text, and the axes 1 and 2 add the token's row and column to it.
    mrope_axes: list[int] = field(default_factory=list)
    # The kinds of decoder layer in which the tokens of a crop see each other both ways.
    bidirectional: Literal["none", "sliding", "all"] = "none"
    filler_token: int | None = None  # If given, the decoder looks this up for an image's tokens.

    @property
    def patch_bytes(self) -> int:
        return CHANNELS * self.patch_size**2

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def max_tokens(self) -> int:
        """Return the most tokens that a crop becomes."""
        return self.max_patches // self.patches_per_token

    @property
    def unsplit_tokens(self) -> int:
        """Return the most tokens that must lie in one prompt chunk."""
        return 0 if self.bidirectional == "none" else self.max_tokens

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def mergers(self) -> list[str]:
        """Name the module behind each plane of features. The first replaces the embedding."""
        return ["merger", *(f"deepstack.{index}" for index in range(len(self.deepstack_layers)))]

    def weight_shapes(self) -> Shapes:
        """List every weight by name. Matrices are [out, in]."""
        shapes = _linear("patches", self.hidden, self.patch_bytes, self.bias)
        shapes["positions.weight"] = self.num_positions, self.hidden
        layer = self.layer_shapes()
        for index in range(self.layers):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        for merger in self.mergers:
            own = self.merger_shapes(deepstack=merger != "merger")
            shapes |= {f"{merger}.{name}": shape for name, shape in own.items()}
        return shapes

    def layer_shapes(self) -> Shapes:
        matrices = dict.fromkeys(("query", "key", "value"), (self.attention_width, self.hidden))
        matrices["out"] = self.hidden, self.attention_width
        if self.gated:
            matrices["gate"] = self.intermediate, self.hidden
        matrices["up"] = self.intermediate, self.hidden
        matrices["down"] = self.hidden, self.intermediate
        shapes = self._norms(self.hidden, "attention_norm", "mlp_norm")
        for module, shape in matrices.items():
            shapes |= _linear(module, *shape, bias=self.bias)
            if self.clipped:  # The lowest and the highest input, and then the same for the output.
                shapes[f"{module}.limits"] = (4,)
        if self.qkv_norm:
            shapes |= self._norms(self.head_dim, "query_norm", "key_norm")
        if self.sandwich:
            shapes |= self._norms(self.hidden, "attention_output_norm", "mlp_output_norm")
        return shapes

    def merger_shapes(self, deepstack: bool) -> Shapes:
        """List a merger's weights by name.

        A deepstack merger norms the joined patches, and the main one norms each patch.
        """
        joined = self.hidden * self.patches_per_token
        shapes = (
            self._norms(joined if deepstack else self.hidden, "norm") if self.final_norm else {}
        )
        if self.merger == "average":
            for name in "average.weight", "average.bias", "average_norm.weight":
                shapes[name] = (self.hidden,)
            return shapes | _linear("down", self.output_size, self.hidden, bias=False)
        if self.merger == "mlp":
            shapes |= _linear("up", joined, joined, bias=True)
        return shapes | _linear("down", self.output_size, joined, bias=self.merger == "mlp")

    def _norms(self, size: int, *modules: str) -> Shapes:
        kinds = ("weight", "bias") if self.norm == "layer" else ("weight",)
        return {f"{module}.{kind}": (size,) for module in modules for kind in kinds}


def _linear(module: str, rows: int, columns: int, bias: bool) -> Shapes:
    shapes: Shapes = {f"{module}.weight": (rows, columns)}
    if bias:
        shapes[f"{module}.bias"] = (rows,)
    return shapes
