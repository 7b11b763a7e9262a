"""The two ways to write the decoder's products. Both take FP32 and a stored tensor, and give FP32.

For one token TensorRT is fastest with a multiplication and a sum along the last axis, which it
fuses with the norm before it. For many tokens it needs matrix products, for the tensor cores.
"""

from typing import Any, Protocol

import numpy as np

from trtgen.graph.builder import FLOAT32, Value


class Products(Protocol):
    def linear(self, x: Value, weight: Value) -> Value:
        """[m, k] and [n, k] give [m, n]."""

    def batched(self, x: Value, cache: Value) -> Value:
        """[rows, heads, m, k] and [rows, heads, n, k] give [rows, heads, m, n]."""


class Reductions:
    def linear(self, x: Value, weight: Value) -> Value:
        return (x.expand(1) * weight).sum(2)

    def batched(self, x: Value, cache: Value) -> Value:
        return (x.expand(3) * cache.expand(2)).sum(4)


class Matrices:
    def linear(self, x: Value, weight: Value) -> Value:
        return _product("Gemm", x, weight, transB=1)

    def batched(self, x: Value, cache: Value) -> Value:
        return _product("MatMul", x, cache.transpose(0, 1, 3, 2))


def _product(kind: str, x: Value, stored: Value, **attributes: Any) -> Value:
    """Operands and result are rounded to the engine's precision, and the sum is FP32.

    TensorRT turns exactly these casts into one kernel. Without them it sums in FP16. Without the
    rounding of the result it copies the weights on every step, and with a bias gets wrong values.
    """
    wide = x.cast(stored.dtype).cast(FLOAT32).op(kind, stored.cast(FLOAT32), **attributes)
    return wide.cast(stored.dtype).cast(FLOAT32)


def products_for(tokens: int) -> Products:
    return Reductions() if tokens == 1 else Matrices()


def computed_once(x: Value) -> Value:
    """Give `x` a kernel of its own. Fused into a reduction, it is computed again for each output.

    TensorRT does not fuse across reductions, so `x` passes through one that changes nothing.
    """
    return (x.expand(2) + x.graph.constant(-np.arange(16), FLOAT32)).max(2)
