"""The decoder's dense work as small ONNX graphs, the subgraphs. Attention runs between them.

A forward pass runs `embedding`, then `qkv`, attention and `mlp` for each layer, and last `select`,
`final_norm` and `head`. Weights are inputs, so all layers of a kind run the same subgraphs.
Everything between two matmuls is FP32, including the residual stream and the norms. A subgraph with
quantized matrices or experts becomes several TensorRT plans, with our kernels between them.
"""

from typing import NamedTuple

from trtgen.graph.builder import FLOAT32, INT32
from trtgen.graph.inputs import Precision
from trtgen.graph.packing import Stored
from trtgen.models.config import ModelConfig

MAX_TOKENS = 2048  # The most tokens in a step.


class Subgraph(NamedTuple):
    """The key of one subgraph, which also names its plan."""

    kind: str  # The part of the forward pass, such as "qkv" or "mlp".
    # The fixed number of tokens. None allows any number, in the plain lowering that suits a CPU.
    tokens: int | None
    layer: int = 0  # The first of the layers that share this subgraph. See `layer_kinds`.
    has_adapters: bool = False  # Its linear layers add each token's LoRA delta.
    low_power: bool = False  # It gets the lowering of low_power.py.

    def __str__(self) -> str:
        kind = f"{self.kind}-lora" if self.has_adapters else self.kind
        layer_suffix = f"-{self.layer}" if self.layer else ""
        return f"{kind}-{self.tokens}{layer_suffix}"


def layer_kinds(config: ModelConfig, precision: Precision) -> list[int]:
    """For each layer, find the first layer that has the same subgraphs."""
    kinds: list[object] = []
    for index, layer in enumerate(config.each_layer):
        prefix = f"layers.{index}."
        packings = {
            name.removeprefix(prefix): packing
            for name, packing in precision.packings.items()
            if name.startswith(prefix)
        }
        kinds.append((layer, packings))
    return [kinds.index(kind) for kind in kinds]


def activation_rows(layer: ModelConfig, precision: Precision) -> dict[str, Stored]:
    """Return one token's row of each buffer that passes between the subgraphs of a layer."""
    dtype = precision.dtype
    embedded_width = layer.hidden if layer.layer_input else 0
    num_gates = 2 * layer.delta.value_heads if layer.delta else 0
    return {
        "tokens": Stored(INT32, ()),
        "positions": Stored(INT32, ()),
        "rows": Stored(INT32, ()),  # The tokens that `select` picks.
        "residual": Stored(FLOAT32, (layer.hidden,)),  # The layer's input.
        "output": Stored(FLOAT32, (layer.hidden,)),  # The residual stream after the layer.
        "normed": Stored(dtype, (layer.hidden,)),  # The input after attention's norm.
        "embedded": Stored(dtype, (embedded_width,)),
        "qkv": Stored(dtype, (layer.qkv_width,)),
        "gates": Stored(FLOAT32, (num_gates,)),  # A recurrent layer's betas and log decays.
        # The output of attention or of the recurrent kernel, before the output projection.
        "attended": Stored(FLOAT32 if layer.recurrent else dtype, (layer.attention_width,)),
        "final": Stored(FLOAT32, (layer.embedding_width or layer.hidden,)),  # The lm_head's input.
        "common": Stored(FLOAT32, (1,)),  # What the lm_head's mean row adds to every logit.
        "logits": Stored(FLOAT32, (layer.vocabulary,)),
    }
