"""The two ways to lower a matmul for TensorRT: a GEMV for one token, and a GEMM for several.

Both take FP32 activations and a stored weight, and return FP32. The GEMV is a Mul and a ReduceSum,
which TensorRT fuses with the work before and after it. The GEMM uses the tensor cores. All the
thresholds here come from timing TensorRT's kernels.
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

SPLIT_ALIGNMENT = 64  # K is split only at multiples of this.

MAX_GEMV_SLICE = 4096  # A GEMV splits K into slices of at most this length, if it can.
MAX_GEMV_SLICES = 16
INT8_HALVED_K = 2048  # One warp sums an INT8 row of this length, and is faster with two halves.

SMALL_BATCH = 64  # Up to this many tokens, a GEMM's time goes into loading its weights.
SPLIT_K_LENGTH = 1024  # A small batch's GEMM aims for splits of this length.
# From this many output features on, a small batch's GEMM has enough tiles without split-K.
LARGE_N = 16384
GEMM_TILE = 128
NUM_SMS = 132  # An H100 has this many. Split-K aims for one tile on each SM.


class MatmulLowering(Protocol):
    def linear(self, x: Value, matrix: Matrix) -> Value:
        """Compute `x @ matrix.T`: shapes [m, k] and [n, k] give [m, n]."""

    def epilogue(self, function: Callable[..., Value], *operands: Value) -> Value:
        """Apply an elementwise function to a matmul's result and to other values of its width."""


@dataclass(frozen=True)
class Gemv:
    """Lowers one token's matmul to a Mul and a ReduceSum."""

    max_unsplit_k: float = 2048
    min_slices: int = 2  # A longer row is split into at least this many slices.

    def linear(self, x: Value, matrix: Matrix) -> Value:
        return self.column(x, matrix).reshape(1, -1)

    def column(self, x: Value, matrix: Matrix) -> Value:
        """Compute the matmul with the shape [n, 1]."""
        slices = self.split_input(x, matrix)
        terms = add_all(map(mul, slices, matrix.split_columns(len(slices))))
        # Scaling after the sum would keep the epilogue out of the GEMV's kernel.
        return row_sums([matrix.apply_scales(terms)])

    def split_input(self, x: Value, matrix: Matrix) -> list[Value]:
        """Split `x` along K into slices, which gives each GPU thread more loads in flight."""
        return x.split(1, matrix.shape[1], self._num_slices(matrix))

    def epilogue(self, function: Callable[..., Value], *operands: Value) -> Value:
        # On columns, TensorRT fuses the function into this GEMV. On rows, it would fuse it into the
        # next GEMV, and compute it again for each of that one's outputs.
        return function(*(operand.reshape(-1, 1) for operand in operands)).reshape(1, -1)

    def _num_slices(self, matrix: Matrix) -> int:
        k = matrix.shape[1]
        if matrix.packing:
            return int8.PER_WORD * (2 if k == INT8_HALVED_K else 1)
        if k > self.max_unsplit_k:
            for count in range(self.min_slices, MAX_GEMV_SLICES + 1):
                if k <= count * MAX_GEMV_SLICE and k % (count * SPLIT_ALIGNMENT) == 0:
                    return count
        return 1


@dataclass(frozen=True)
class Gemm:
    """Lowers a matmul to ONNX's Gemm, or with split-K to a batched MatMul and a sum."""

    num_tokens: int | None = None  # None turns split-K off, as it only costs time on a CPU.

    def linear(self, x: Value, matrix: Matrix) -> Value:
        n, k = matrix.shape
        num_splits = 1
        if k % SPLIT_ALIGNMENT == 0:
            num_splits = math.gcd(self._best_num_splits(n, k), k // SPLIT_ALIGNMENT)
        if num_splits == 1:
            return _matmul_with_fp32_sums("Gemm", x, matrix.weight, transB=1)
        x = x.reshape(-1, num_splits, k // num_splits).transpose(1, 0, 2)
        weight = matrix.weight.reshape(n, num_splits, -1).transpose(1, 2, 0)
        partial_sums = _matmul_with_fp32_sums("MatMul", x, weight)
        return add_all(partial_sums.split(0, num_splits, num_splits)).reshape(-1, n)

    def epilogue(self, function: Callable[..., Value], *operands: Value) -> Value:
        return function(*operands)

    def _best_num_splits(self, n: int, k: int) -> int:
        """Choose the split-K factor. Without one, a GEMM of few tiles leaves most SMs idle."""
        if self.num_tokens is None:
            return 1
        splits_by_length = min(8, 1 << ((k - 1) // SPLIT_K_LENGTH).bit_length())
        if self.num_tokens <= 8:
            return 4 if splits_by_length > 1 else 1
        if self.num_tokens <= 32:
            return splits_by_length
        if self.num_tokens <= SMALL_BATCH:
            return splits_by_length if splits_by_length > 2 and n < LARGE_N else 1
        if k >= 2 * n:
            num_tiles = math.ceil(self.num_tokens / GEMM_TILE) * math.ceil(n / GEMM_TILE)
            for num_splits in (4, 2):
                if num_splits * num_tiles <= NUM_SMS:
                    return num_splits
        return 1


def _matmul_with_fp32_sums(op_type: str, x: Value, weight: Value, **attributes: Any) -> Value:
    """Multiply with operands and result rounded to the weight's dtype, and accumulate in FP32.

    TensorRT turns exactly these casts into one kernel. Without them it accumulates in FP16. Without
    the rounding of the result it copies the weight on every step, and with a bias it gives wrong
    values.
    """
    x = x.cast(weight.dtype).cast(FLOAT32)
    y = x.op(op_type, weight.cast(FLOAT32), **attributes)
    return y.cast(weight.dtype).cast(FLOAT32)


def fusion_barrier(x: Value) -> Value:
    """Make TensorRT compute `x` in a kernel of its own, and store it.

    Fused into a GEMV, `x` would be computed again for each output. TensorRT does not fuse across
    reductions, so `x` passes through one that changes nothing: max(x, x - 1, ..., x - 15).
    """
    return (x.expand(-1) + x.graph.constant(-np.arange(16), FLOAT32)).max(-1)


def row_sums(slices: Iterable[Value]) -> Value:
    """Sum each row of a matrix that is given as slices of its columns. The shape is [rows, 1]."""
    return add_all(slices).sum(1).reshape(-1, 1)


def add_all(terms: Iterable[Value]) -> Value:
    return reduce(add, terms)
