"""Calls to our own kernels from inside a subgraph, and cutting the subgraph around them.

TensorRT runs neither quantized matmuls nor mixture-of-experts (MoE) layers here. Where a subgraph
needs one, the lowering records a `Call`, and treats the call's result as one more graph input.
`cut_at_calls` then splits the graph into the TensorRT plans that run between the calls.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from trtgen.graph.builder import DType, Graph
from trtgen.graph.packing import Packing, Stored
from trtgen.models.config import Experts

# The arguments of a call that are activations. All other arguments are weights.
ACTIVATION_ARGUMENTS = ("x", "routing_weights", "out")


class Matmul(NamedTuple):
    """Computes `out = x @ weight.T`, with a quantized weight, the weights of MoE experts, or both.

    In an MoE matmul, `out` has a row for each pair of a token and one of its top-k experts.
    """

    out_features: int  # In an MoE matmul, this counts the outputs of one expert.
    in_features: int
    packing: Packing | None = None  # This is None if the weight is not quantized.
    bias_scale: float = 0  # The bias is multiplied by this. 0 means that there is no bias.
    experts: Experts | None = None
    # True for the experts' down projection: `x` already has a row for each pair of token and
    # expert, and each row of `out` is multiplied by that pair's routing weight.
    applies_routing_weights: bool = False
    quantizes_input: bool = False  # W8A8: `x` is first rounded to the 8-bit type of the weight.


class Route(NamedTuple):
    """MoE routing: picks each token's top-k experts from the router's logits `x`.

    It writes the routing weights to `out`. The MoE matmuls that follow use the experts it picked.
    """

    experts: Experts


class Lora(NamedTuple):
    """Computes `out = (x @ a.T) @ b`, where each token has the `a` and `b` of its own adapter.

    If the call has the tensor "gain", an RMSNorm with that gain is applied to `x` first.
    """

    in_features: int
    segments: tuple[int, ...]  # The outputs come in parts of these sizes, each with its own `a`.
    dtype: DType  # The dtype of `x` and `out`.
    norm_epsilon: float
    gain_offset: int  # This is added to the gain.


Operation = Matmul | Route | Lora


class Call(NamedTuple):
    """One launch of our own kernels, with the tensors that it reads and writes."""

    operation: Operation
    tensors: Mapping[str, str]  # The tensor's name for each argument. The result goes to "out".


class Lowered(NamedTuple):
    """A subgraph as the ONNX models and kernel calls that compute it."""

    steps: list[onnx.ModelProto | Call]  # These are in the order in which they run.
    work: dict[str, Stored]  # One token's row of each buffer that passes between the steps.


def cut_at_calls(graph: Graph, calls: list[Call]) -> Lowered:
    """Split a graph into one plan before each call and one after the last call.

    A node goes into the plan right before the first call that needs its value. Plans without nodes
    are left out.
    """
    if not calls:
        return Lowered(steps=[graph.finish()], work={})
    return _Cutter(graph.model, calls).cut()


class _Cutter:
    def __init__(self, model: onnx.ModelProto, calls: list[Call]) -> None:
        graph = onnx.shape_inference.infer_shapes(model).graph
        tensors = [*graph.input, *graph.value_info, *graph.output]
        self._graph = model.graph
        self._calls = calls
        self._types = {tensor.name: tensor.type.tensor_type for tensor in tensors}
        self._constants = {constant.name: constant for constant in graph.initializer}
        self._token_dim = model.graph.output[0].type.tensor_type.shape.dim[0]
        self._call_results = {call.tensors["out"] for call in calls}
        # The nodes that are in no plan yet, by the name of their output.
        self._unplaced = {node.output[0]: node for node in graph.node}
        # The buffer or weight behind each tensor that crosses the border of a plan.
        external: set[str] = {tensor.name for tensor in (*graph.input, *graph.output)}
        self._buffer_names = {name: name for name in external - self._call_results}
        self._work: dict[str, Stored] = {}

    def cut(self) -> Lowered:
        last_outputs = self._outputs_of_last_plan()
        call_inputs = [self._before_casts(call.tensors["x"]) for call in self._calls]
        plans = [list(self._take_nodes(name)) for name in call_inputs]
        plans.append([node for name in last_outputs for node in self._take_nodes(name)])

        steps: list[onnx.ModelProto | Call] = []
        for index, nodes in enumerate(plans):
            if nodes:
                later_nodes = [node for plan in plans[index + 1 :] for node in plan]
                needed = {name for node in later_nodes for name in node.input}
                steps.append(self._model(nodes, needed.union(call_inputs, last_outputs)))
            if index < len(self._calls):
                steps.append(self._with_buffers(self._calls[index], call_inputs[index]))
        return Lowered(steps, self._work)

    def _outputs_of_last_plan(self) -> list[str]:
        """Let calls write their results straight into graph outputs. Return the other outputs."""
        others = []
        for output in self._graph.output:
            source = self._before_casts(output.name)
            if source in self._call_results:
                self._buffer_names[source] = output.name
            else:
                others.append(output.name)
        return others

    def _before_casts(self, name: str) -> str:
        """Trace a tensor back through casts to FP32 and back, which change no value."""
        dtype = self._types[name].elem_type
        source = name
        while (node := self._unplaced.get(name)) and node.op_type in ("Cast", "Identity"):
            name = node.input[0]
            if self._types[name].elem_type == dtype:
                source = name
            elif self._types[name].elem_type != TensorProto.FLOAT:
                break
        return source

    def _take_nodes(self, name: str, is_operand: bool = False) -> Iterator[onnx.NodeProto]:
        """Yield the unplaced nodes that compute a tensor, in order, and mark them as placed.

        A cast to FP32 stays unplaced, so that every plan which needs it repeats it. The values
        that pass between plans then keep their 16 bits.
        """
        node = self._unplaced.get(name)
        if node is None:
            return
        is_upcast = node.op_type == "Cast" and self._types[name].elem_type == TensorProto.FLOAT
        if not (is_upcast and is_operand):
            del self._unplaced[name]
        for operand in node.input:
            yield from self._take_nodes(operand, is_operand=True)
        yield node

    def _model(self, nodes: list[onnx.NodeProto], needed: set[str]) -> onnx.ModelProto:
        """Make a model of `nodes`, whose outputs are those of its tensors that are `needed`."""
        producers = {node.output[0]: node for node in nodes}
        operands = dict.fromkeys(name for node in nodes for name in node.input)
        model = Graph(self._graph.name).model
        graph = model.graph
        for name in operands:
            if name in self._constants:
                graph.initializer.append(self._constants[name])
            elif name not in producers:
                graph.input.append(self._value_info(name))
        for name in producers:
            if name in needed and name not in self._unplaced:
                graph.output.append(self._value_info(name))
        graph.node.extend(producers.values())
        for node in graph.node:
            node.input[:] = [self._buffer_names.get(name, name) for name in node.input]
            node.output[:] = [self._buffer_names.get(name, name) for name in node.output]
        return model

    def _with_buffers(self, call: Call, x: str) -> Call:
        """Return the call with `x` as its input, and with buffers in place of its activations."""
        tensors = {**call.tensors, "x": x}
        for argument in ACTIVATION_ARGUMENTS:
            if argument in tensors:
                tensors[argument] = self._buffer_name(tensors[argument])
        return Call(call.operation, tensors)

    def _value_info(self, name: str) -> onnx.ValueInfoProto:
        info = onnx.ValueInfoProto(name=self._buffer_name(name))
        info.type.tensor_type.CopyFrom(self._types[name])
        if info.name in self._work:  # Shape inference loses a symbolic number of tokens.
            info.type.tensor_type.shape.dim[0].CopyFrom(self._token_dim)
        return info

    def _buffer_name(self, name: str) -> str:
        """Return the buffer that holds a tensor. An intermediate gets the next work buffer."""
        if name not in self._buffer_names:
            buffer = f"work.{len(self._work)}"
            tensor_type = self._types[name]
            dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            row_shape = tuple(dim.dim_value for dim in tensor_type.shape.dim[1:])
            self._buffer_names[name] = buffer
            self._work[buffer] = Stored(dtype, row_shape)
        return self._buffer_names[name]
