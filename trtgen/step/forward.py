"""The ops of a decoder's forward pass. The target and the drafters are built from these."""

from trtgen.step.model import Model
from trtgen.step.ops import Attend, Op, RunSubgraph
from trtgen.step.shape import PassShape


def embed(model: Model, shape: PassShape) -> list[Op]:
    return [_subgraph_op(model, "embedding", shape.num_tokens, layer=-1, proposal=shape.proposal)]


def decoder_layer(model: Model, layer: int, shape: PassShape, causal: bool = True) -> list[Op]:
    return [
        _subgraph_op(model, "qkv", shape.num_tokens, layer, shape.proposal, shape.has_adapters),
        Attend(model=model, layer=layer, proposal=shape.proposal, shape=shape, causal=causal),
        _subgraph_op(model, "mlp", shape.num_tokens, layer, shape.proposal, shape.has_adapters),
    ]


def all_layers(model: Model, shape: PassShape, causal: bool = True) -> list[Op]:
    layers = range(model.config.layers)
    return [op for layer in layers for op in decoder_layer(model, layer, shape, causal)]


def lm_head(model: Model, num_rows: int, select: bool, proposal: bool = False) -> list[Op]:
    """Compute logits for every token, or with `select` for the tokens that "rows" lists.

    These subgraphs run as further layers, so each reads the residual that the one before wrote.
    """
    layer = model.config.layers
    ops: list[Op] = []
    if select:
        ops.append(_subgraph_op(model, "select", num_rows, layer, proposal))
        layer += 1
    if num_rows == 1 and model.static_shapes:  # Otherwise TensorRT repeats it for each logit.
        ops.append(_subgraph_op(model, "final_norm", num_rows, layer, proposal))
    ops.append(_subgraph_op(model, "head", num_rows, layer, proposal))
    return ops


def _subgraph_op(
    model: Model, kind: str, num_tokens: int, layer: int, proposal: bool, has_adapters: bool = False
) -> RunSubgraph:
    own_layer = layer if layer in range(model.config.layers) else 0
    return RunSubgraph(
        model=model,
        layer=layer,
        proposal=proposal,
        subgraph=model.subgraph(kind, num_tokens, own_layer)._replace(has_adapters=has_adapters),
        num_tokens=num_tokens,
    )
