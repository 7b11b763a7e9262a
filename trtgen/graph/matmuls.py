"""The two ways to write the decoder's products. Both take FP32 and a stored tensor, and give FP32.

For one token TensorRT is fastest with a multiplication and a sum along the last axis, which it
fuses with the work before and after it. For many tokens it needs matrix products, for the tensor
cores. The sizes here come from timing its kernels.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, Protocol

import numpy as np

from trtgen.graph import int8
from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.matrix import Matrix

LONGEST_PIECE = 4096
FEW_TOKENS, MANY_OUTPUTS, PART = 64, 16384, 1024
TILE, ENOUGH_TILES = 128, 132
HALVED_ROW = 2048  # of 8 bits: one warp takes such a row, and is quicker with its halves
GRAIN = 64  # a row is cut only at multiples of this


class Products(Protocol):
    def linear(self, x: Value, matrix: Matrix) -> Value:
        """[m, k] and [n, k] give [m, n]."""

    def then(self, function: Callable[..., Value], *products: Value) -> Value:
        """An elementwise function of a product, and of other values as wide as it."""


@dataclass(frozen=True)
class Reductions:
    longest_whole: float = 2048  # a longer row is cut

    def linear(self, x: Value, matrix: Matrix) -> Value:
        return self.column(x, matrix).reshape(1, -1)

    def column(self, x: Value, matrix: Matrix) -> Value:
        """The product as [n, 1]. Scales after the sum would keep what follows out of its kernel."""
        pieces = self.pieces(x, matrix)
        return column_of_sums([matrix.scaled(total(map(mul, pieces, matrix.pieces(len(pieces)))))])

    def pieces(self, x: Value, matrix: Matrix) -> list[Value]:
        """`x`, cut as the rows of `matrix` are, so that each thread has more loads in flight."""
        k = matrix.size[1]
        if matrix.packing:
            return x.split(1, k, int8.PER_WORD * (2 if k == HALVED_ROW else 1))
        counts = (n for n in range(2, 17) if k <= n * LONGEST_PIECE and k % (n * GRAIN) == 0)
        count = next(counts, 1) if k > self.longest_whole else 1
        return x.split(1, k, count)

    def then(self, function: Callable[..., Value], *products: Value) -> Value:
        """On columns it runs in the product's kernel. On rows, in the next one, for each output."""
        return function(*(product.reshape(-1, 1) for product in products)).reshape(1, -1)


@dataclass(frozen=True)
class Matrices:
    tokens: int | None = None  # without it no product is cut, which on a CPU only costs time

    def linear(self, x: Value, matrix: Matrix) -> Value:
        """The sum is cut into a batch of products, or much of the GPU would have no tile to do."""
        (n, k), weight = matrix.size, matrix.stored
        count = 1 if k % GRAIN else math.gcd(self._parts(n, k), k // GRAIN)
        if count == 1:
            return matrix_product("Gemm", x, weight, transB=1)
        x = x.reshape(-1, count, k // count).transpose(1, 0, 2)
        parts = matrix_product("MatMul", x, weight.reshape(n, count, -1).transpose(1, 2, 0))
        return total(parts.split(0, count, count)).reshape(-1, n)

    def then(self, function: Callable[..., Value], *products: Value) -> Value:
        return function(*products)

    def _parts(self, n: int, k: int) -> int:
        tokens, by_length = self.tokens, min(8, 1 << ((k - 1) // PART).bit_length())
        if tokens is None:
            return 1
        if tokens <= 8:
            return 4 if by_length > 1 else 1
        if tokens <= FEW_TOKENS:
            return by_length if tokens <= 32 or (by_length > 2 and n < MANY_OUTPUTS) else 1
        tiles = math.ceil(tokens / TILE) * math.ceil(n / TILE)
        return 1 if k < 2 * n else next((p for p in (4, 2) if p * tiles <= ENOUGH_TILES), 1)


def matrix_product(kind: str, x: Value, stored: Value, **attributes: Any) -> Value:
    """Operands and result are rounded to the engine's precision, and the sum is FP32.

    TensorRT turns exactly these casts into one kernel. Without them it sums in FP16. Without the
    rounding of the result it copies the weights on every step, and with a bias gets wrong values.
    """
    wide = x.cast(stored.dtype).cast(FLOAT32).op(kind, stored.cast(FLOAT32), **attributes)
    return wide.cast(stored.dtype).cast(FLOAT32)


def computed_once(x: Value) -> Value:
    """Give `x` a kernel of its own. Fused into a reduction, it is computed again for each output.

    TensorRT does not fuse across reductions, so `x` passes through one that changes nothing.
    """
    return (x.expand(-1) + x.graph.constant(-np.arange(16), FLOAT32)).max(-1)


def column_of_sums(pieces: Iterable[Value]) -> Value:
    return total(pieces).sum(1).reshape(-1, 1)


def total(terms: Iterable[Value]) -> Value:
    return reduce(add, terms)
