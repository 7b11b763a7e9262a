"""A small builder for ONNX graphs, so that a graph is written like NumPy code."""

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
    """An ONNX model under construction."""

    def __init__(self, name: str) -> None:
        self.model = onnx.ModelProto(ir_version=IR_VERSION)
        self.model.opset_import.add(version=OPSET)
        self.model.graph.name = name
        self._constants: dict[tuple[DType, tuple[int, ...], bytes], Value] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
        info = helper.make_tensor_value_info(name, _onnx_type(dtype), shape)
        self.model.graph.input.append(info)
        return Value(self, name, np.dtype(dtype))

    def output(self, value: Value, shape: Sequence[int | str]) -> None:
        info = helper.make_tensor_value_info(value.name, _onnx_type(value.dtype), shape)
        self.model.graph.output.append(info)

    def finish(self) -> onnx.ModelProto:
        """Drop the inputs that no node reads, and return the model."""
        graph = self.model.graph
        read = {name for node in graph.node for name in node.input}
        for unread in [tensor for tensor in graph.input if tensor.name not in read]:
            graph.input.remove(unread)
        return self.model

    def constant(self, content: ArrayLike, dtype: DTypeLike = np.int64) -> Value:
        """Add a constant to the graph. Equal constants share one initializer."""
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
        op_type: str,
        *others: Value,
        name: str = "",
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> Value:
        """Apply any ONNX operator. The output has this tensor's dtype unless `dtype` is given."""
        nodes = self.graph.model.graph.node
        name = name or f"{op_type}{len(nodes)}"
        node = nodes.add(op_type=op_type, input=[x.name for x in (self, *others)], output=[name])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return Value(self.graph, name, self.dtype if dtype is None else np.dtype(dtype))

    def cast(self, dtype: DTypeLike) -> Value:
        return self if self.dtype == dtype else self.op("Cast", dtype=dtype, to=_onnx_type(dtype))

    def reshape(self, *shape: int) -> Value:
        return self.op("Reshape", self.graph.constant(shape))

    def transpose(self, *axes: int) -> Value:
        return self.op("Transpose", perm=axes)

    def slice(self, axis: int, start: int, stop: int) -> Value:
        return self.op("Slice", *(self.graph.constant([n]) for n in (start, stop, axis)))

    def split(self, axis: int, size: int, count: int) -> list[Value]:
        """Cut an axis of length `size` into `count` equal slices."""
        if count == 1:
            return [self]
        step = size // count
        return [self.slice(axis, start, start + step) for start in range(0, size, step)]

    def take(self, indices: Value) -> Value:
        return self.op("Gather", indices)

    def concat(self, axis: int, *others: Value) -> Value:
        return self.op("Concat", *others, axis=axis) if others else self

    def where(self, mask: ArrayLike, others: Value) -> Value:
        """Keep this tensor where the constant `mask` is true, and take `others` elsewhere."""
        return self.graph.constant(mask, np.bool_).op("Where", self, others, dtype=self.dtype)

    def expand(self, axis: int) -> Value:
        """Insert an axis of length 1, as `numpy.expand_dims` does."""
        return self.op("Unsqueeze", self.graph.constant([axis]))

    def broadcast(self, *shape: int) -> Value:
        return self.op("Expand", self.graph.constant(shape))

    def max(self, axis: int) -> Value:
        return self.op("ReduceMax", self.graph.constant([axis]), keepdims=0)

    def sum(self, axis: int) -> Value:
        return self.op("ReduceSum", self.graph.constant([axis]), keepdims=0)

    def mean(self) -> Value:
        """Average over the last axis, and keep that axis with length 1."""
        return self.op("ReduceMean", self.graph.constant([-1]))

    def soft_cap(self, cap: float | None) -> Value:
        """Return cap * tanh(x / cap), or x itself if there is no cap."""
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


def _onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
