"""Writing an ONNX graph the way one writes array code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET = 24
IR_VERSION = 11

DType = np.dtype[Any]
FLOAT32: DType = np.dtype(np.float32)
INT32: DType = np.dtype(np.int32)
DTYPES: dict[str, DType] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": FLOAT32,
}


class Graph:
    def __init__(self, name: str) -> None:
        self.model = onnx.ModelProto(ir_version=IR_VERSION)
        self.model.opset_import.add(version=OPSET)
        self.model.graph.name = name
        self._constants: dict[tuple[DType, tuple[int, ...], bytes], Value] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
        self.model.graph.input.append(helper.make_tensor_value_info(name, _code(dtype), shape))
        return Value(self, name, np.dtype(dtype))

    def output(self, value: Value, shape: Sequence[int | str]) -> None:
        info = helper.make_tensor_value_info(value.name, _code(value.dtype), shape)
        self.model.graph.output.append(info)

    def finish(self) -> onnx.ModelProto:
        """The model, without the inputs that nothing reads."""
        graph = self.model.graph
        read = {name for node in graph.node for name in node.input}
        for unread in [tensor for tensor in graph.input if tensor.name not in read]:
            graph.input.remove(unread)
        return self.model

    def constant(self, content: ArrayLike, dtype: DTypeLike = np.int64) -> Value:
        array = np.asarray(content, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            name = f"constant{len(self._constants)}"
            self.model.graph.initializer.append(numpy_helper.from_array(array, name))
            self._constants[key] = Value(self, name, array.dtype)
        return self._constants[key]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Each method appends a node and returns the node's output."""

    graph: Graph
    name: str
    dtype: DType

    def op(
        self,
        kind: str,
        *others: Value,
        name: str = "",
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> Value:
        nodes = self.graph.model.graph.node
        name = name or f"{kind}{len(nodes)}"
        node = nodes.add(op_type=kind, input=[x.name for x in (self, *others)], output=[name])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return Value(self.graph, name, self.dtype if dtype is None else np.dtype(dtype))

    def cast(self, dtype: DTypeLike) -> Value:
        return self if self.dtype == dtype else self.op("Cast", dtype=dtype, to=_code(dtype))

    def reshape(self, *shape: int) -> Value:
        return self.op("Reshape", self.graph.constant(shape))

    def transpose(self, *axes: int) -> Value:
        return self.op("Transpose", perm=axes)

    def slice(self, axis: int, start: int, stop: int) -> Value:
        return self.op("Slice", *(self.graph.constant([n]) for n in (start, stop, axis)))

    def split(self, axis: int, size: int, count: int) -> list[Value]:
        """`count` equal pieces of an axis of `size`."""
        step = size // count
        return (
            [self] if count == 1 else [self.slice(axis, n, n + step) for n in range(0, size, step)]
        )

    def take(self, indices: Value) -> Value:
        return self.op("Gather", indices)

    def concat(self, axis: int, *others: Value) -> Value:
        return self.op("Concat", *others, axis=axis) if others else self

    def where(self, mask: ArrayLike, others: Value) -> Value:
        return self.graph.constant(mask, np.bool_).op("Where", self, others, dtype=self.dtype)

    def expand(self, axis: int) -> Value:
        return self.op("Unsqueeze", self.graph.constant([axis]))

    def broadcast(self, *shape: int) -> Value:
        return self.op("Expand", self.graph.constant(shape))

    def max(self, axis: int) -> Value:
        return self.op("ReduceMax", self.graph.constant([axis]), keepdims=0)

    def sum(self, axis: int) -> Value:
        return self.op("ReduceSum", self.graph.constant([axis]), keepdims=0)

    def mean(self) -> Value:
        """Over the last axis, which stays."""
        return self.op("ReduceMean", self.graph.constant([-1]))

    def capped(self, cap: float | None) -> Value:
        return self if cap is None else (self * (1 / cap)).op("Tanh") * cap

    def __add__(self, other: Value | float) -> Value:
        return self.op("Add", self._operand(other))

    def __sub__(self, other: Value | float) -> Value:
        return self.op("Sub", self._operand(other))

    def __mul__(self, other: Value | float) -> Value:
        return self.op("Mul", self._operand(other))

    def __truediv__(self, other: Value | float) -> Value:
        return self.op("Div", self._operand(other))

    def _operand(self, other: Value | float) -> Value:
        if isinstance(other, Value):
            return other.cast(self.dtype)
        return self.graph.constant(other, self.dtype)


def _code(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
