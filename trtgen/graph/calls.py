"""Work that TensorRT leaves to our kernels, and cutting a graph around it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from trtgen.graph.builder import Graph
from trtgen.graph.packing import Packing, Stored
from trtgen.models.config import Experts


class Matmul(NamedTuple):
    """`out` is `x` times a matrix. With experts, it has a row for each that a token has chosen."""

    rows: int  # of the matrix, or of one expert's
    columns: int
    packing: Packing | None = None
    bias: float = 0  # the factor of `bias`
    experts: Experts | None = None
    per_token: bool = True  # or else `x` and the factors `shares` have a row for each of `out`


class Route(NamedTuple):
    """From the router's logits `x`, the chosen experts' shares. Later products use its choice."""

    experts: Experts


class Call(NamedTuple):
    operation: Matmul | Route
    tensors: Mapping[str, str]  # by argument. It writes `out`.


class Parts(NamedTuple):
    steps: list[onnx.ModelProto | Call]
    work: dict[str, Stored]  # one token's row of each buffer that passes between them


def cut(graph: Graph, calls: list[Call]) -> Parts:
    """Each node goes into the plan right before the first call that needs it, or into the last.

    The result of a call is one of the graph's inputs.
    """
    return _Cutter(graph.model, calls).parts() if calls else Parts([graph.finish()], {})


class _Cutter:
    def __init__(self, model: onnx.ModelProto, calls: list[Call]) -> None:
        self._graph, self._calls = model.graph, calls
        graph = onnx.shape_inference.infer_shapes(model).graph
        tensors = *graph.input, *graph.value_info, *graph.output
        self._types = {tensor.name: tensor.type.tensor_type for tensor in tensors}
        self._nodes = {node.output[0]: node for node in graph.node}
        self._tokens = self._graph.output[0].type.tensor_type.shape.dim[0]
        self._constants = {constant.name: constant for constant in graph.initializer}
        self._results = {call.tensors["out"] for call in calls}
        bound: set[str] = {tensor.name for tensor in (*graph.input, *graph.output)} - self._results
        self._names = {name: name for name in bound}
        self._work: dict[str, Stored] = {}

    def parts(self) -> Parts:
        outputs = []
        for output in self._graph.output:
            if (source := self._source(output.name)) in self._results:
                self._names[source] = output.name
            else:
                outputs.append(output.name)
        wanted = [[self._source(call.tensors["x"])] for call in self._calls] + [outputs]
        plans = [[node for name in names for node in self._take(name)] for names in wanted]
        steps: list[onnx.ModelProto | Call] = []
        for index, nodes in enumerate(plans):
            later = {name for plan in plans[index + 1 :] for node in plan for name in node.input}
            if nodes:
                steps.append(self._plan(nodes, later.union(*wanted)))
            for operation, tensors in self._calls[index : index + 1]:
                own = {**tensors, "x": wanted[index][0]}
                own |= {key: self._name(own[key]) for key in ("x", "shares", "out") if key in own}
                steps.append(Call(operation, own))
        return Parts(steps, self._work)

    def _source(self, name: str) -> str:
        """The same values from before a round trip through FP32, which needs no plan."""
        kind, source = self._types[name].elem_type, name
        while (node := self._nodes.get(name)) and node.op_type in ("Cast", "Identity"):
            if self._types[name := node.input[0]].elem_type == kind:
                source = name
            elif self._types[name].elem_type != TensorProto.FLOAT:
                break
        return source

    def _take(self, name: str, operand: bool = False) -> Iterator[onnx.NodeProto]:
        """The nodes that compute it and are in no plan yet, in order.

        Each plan widens what it reads itself, so that 16 bits pass between them.
        """
        if node := self._nodes.get(name):
            widens = node.op_type == "Cast" and self._types[name].elem_type == TensorProto.FLOAT
            if not (widens and operand):
                del self._nodes[name]
            for before in node.input:
                yield from self._take(before, operand=True)
            yield node

    def _plan(self, nodes: list[onnx.NodeProto], needed: set[str]) -> onnx.ModelProto:
        made = {node.output[0]: node for node in nodes}
        read = [n for n in dict.fromkeys(n for node in nodes for n in node.input) if n not in made]
        graph = (plan := Graph(self._graph.name).model).graph
        graph.initializer.extend(self._constants[n] for n in read if n in self._constants)
        graph.input.extend(self._info(name) for name in read if name not in self._constants)
        graph.output.extend(self._info(n) for n in made if n in needed and n not in self._nodes)
        graph.node.extend(made.values())
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [self._names.get(name, name) for name in names]
        return plan

    def _info(self, name: str) -> onnx.ValueInfoProto:
        info = onnx.ValueInfoProto(name=self._name(name))
        info.type.tensor_type.CopyFrom(self._types[name])
        if info.name in self._work:
            info.type.tensor_type.shape.dim[0].CopyFrom(self._tokens)
        return info

    def _name(self, name: str) -> str:
        if name not in self._names:
            self._names[name] = own = f"work.{len(self._work)}"
            kind = self._types[name]
            row = tuple(dim.dim_value for dim in kind.shape.dim[1:])
            self._work[own] = Stored(helper.tensor_dtype_to_np_dtype(kind.elem_type), row)
        return self._names[name]
