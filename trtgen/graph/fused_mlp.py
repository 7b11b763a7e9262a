"""Lowering one token's `mlp` subgraph to three quantized matmuls, without any TensorRT plan.

Normally a small plan follows each of these matmuls, for the activation or for a residual addition
and a norm. In a Llama-like layer, our kernel can do that work in its epilogue.
"""

from trtgen.graph.builder import FLOAT32
from trtgen.graph.calls import AddAndNorm, Call, Lowered, Matmul, SwiGlu
from trtgen.graph.inputs import Precision, can_merge_gate_up
from trtgen.graph.mlp import HEADROOM
from trtgen.graph.packing import SHARED_BY_ROWS, Packing, Stored
from trtgen.graph.subgraphs import Subgraph
from trtgen.models.config import ModelConfig

FUSE_EPILOGUES = True
MAX_HIDDEN = 8192  # One program of the kernel holds a token's hidden state in its registers.


def can_fuse_mlp(config: ModelConfig, precision: Precision, subgraph: Subgraph) -> bool:
    if not FUSE_EPILOGUES or subgraph.kind != "mlp" or subgraph.tokens != 1:
        return False
    layer = config.layer(subgraph.layer)
    prefix = f"layers.{subgraph.layer}"
    packings = [precision.packings.get(f"{prefix}.{name}") for name in ("out", "gate", "down")]
    has_plain_norms = (layer.block, layer.norm, layer.norm_gain) == ("pre_norm", "rms", "weight")
    has_plain_swiglu = layer.gated and layer.activation == "silu" and not layer.mlp_bias
    has_extras = layer.sparse or layer.layer_input or layer.layer_scale or "gate" in layer.qkv_parts
    return (
        has_plain_norms
        and has_plain_swiglu
        and not (has_extras or layer.out_bias or subgraph.has_adapters)
        and layer.hidden <= MAX_HIDDEN
        and all(packing and _takes_plain_input(packing) for packing in packings)
        and can_merge_gate_up(prefix, (layer.intermediate, layer.hidden), precision)
    )


def _takes_plain_input(packing: Packing) -> bool:
    """A plan must first reorder or scale the input if the matrix has a tensor for its columns."""
    return packing.tensors(num_rows=1, num_columns=1).keys().isdisjoint(SHARED_BY_ROWS)


def lower_fused_mlp(config: ModelConfig, precision: Precision, subgraph: Subgraph) -> Lowered:
    layer = config.layer(subgraph.layer)

    def call(
        module: str, shape: tuple[int, int], epilogue: AddAndNorm | SwiGlu, **tensors: str
    ) -> Call:
        packing = precision.packings[f"layers.{subgraph.layer}.{module.removesuffix('_up')}"]
        weights = {part: f"layer.{module}.{part}" for part in packing.tensors(*shape)}
        return Call(Matmul(*shape, packing, epilogue=epilogue), weights | tensors)

    out = call(
        "out",
        (layer.hidden, layer.attention_width),
        AddAndNorm(output_scale=1, epsilon=layer.norm_epsilon),
        x="attended",
        residual="residual",
        new_residual="work.0",
        gain="layer.mlp_norm.weight",
        out="work.1",
    )
    gate_up = call(
        "gate_up",
        (2 * layer.intermediate, layer.hidden),
        SwiGlu(output_scale=1 / HEADROOM),
        x="work.1",
        out="work.2",
    )
    down = call(
        "down",
        (layer.hidden, layer.intermediate),
        AddAndNorm(output_scale=HEADROOM, epsilon=layer.norm_epsilon),
        x="work.2",
        residual="work.0",
        new_residual="output",
        gain="next.attention_norm.weight",
        out="normed",
    )
    work = {
        "work.0": Stored(FLOAT32, (layer.hidden,)),
        "work.1": Stored(precision.dtype, (layer.hidden,)),
        "work.2": Stored(precision.dtype, (layer.intermediate,)),
    }
    return Lowered([out, gate_up, down], work)
