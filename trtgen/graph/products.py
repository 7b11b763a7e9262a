"""The two ways to write the decoder's products. Both take and give FP32.

For one token TensorRT is fastest with a multiplication and a sum, which it fuses with the norm,
bias and activation around them. For many tokens it needs matrix products, for the tensor cores.
"""

from typing import Any, Protocol

from trtgen.graph.builder import FLOAT32, Value


class Products(Protocol):
    def linear(self, x: Value, weight: Value) -> Value:
        """[tokens, in] and [out, in] give [tokens, out]."""

    def scores(self, queries: Value, keys: Value) -> Value:
        """[rows, heads, queries, dim] and [..., window, dim] give [..., queries, window]."""

    def mix(self, shares: Value, values: Value) -> Value:
        """[rows, heads, queries, window] and [..., window, dim] give [..., queries, dim]."""


class Reductions:
    def linear(self, x: Value, weight: Value) -> Value:
        return (_expand(x, 1) * weight).sum(2)

    def scores(self, queries: Value, keys: Value) -> Value:
        return (_expand(queries, 3) * _expand(keys, 2)).sum(4)

    def mix(self, shares: Value, values: Value) -> Value:
        return (_expand(shares, 4) * _expand(values, 2)).sum(3)


class Matrices:
    """The operands are rounded to the engine's precision, and the sums are FP32."""

    def linear(self, x: Value, weight: Value) -> Value:
        return _product("Gemm", x, weight, transB=1)

    def scores(self, queries: Value, keys: Value) -> Value:
        return _product("MatMul", queries, keys.transpose(0, 1, 3, 2))

    def mix(self, shares: Value, values: Value) -> Value:
        return _product("MatMul", shares, values)


def _product(kind: str, x: Value, stored: Value, **attributes: Any) -> Value:
    return x.cast(stored.dtype).cast(FLOAT32).op(kind, stored.cast(FLOAT32), **attributes)


def _expand(x: Value, axis: int) -> Value:
    return x.op("Unsqueeze", x.graph.constant([axis]))
