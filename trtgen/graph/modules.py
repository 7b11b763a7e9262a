"""Lowering norms and linear layers. A module is named by its weights, such as "layer.qkv"."""

import math
from dataclasses import dataclass, field
from operator import add

from trtgen.graph.builder import FLOAT32, DType, Value
from trtgen.graph.calls import Call, Matmul, Operation
from trtgen.graph.matmuls import Gemv, MatmulLowering, fusion_barrier, row_sums
from trtgen.graph.matrix import Matrix
from trtgen.graph.packing import INT8
from trtgen.graph.tables import fuses_norm, norm_table_names
from trtgen.graph.w8a8 import quantizes_input
from trtgen.models.config import Experts, ModelConfig

UNSPLIT_GEMV = Gemv(max_unsplit_k=math.inf)
SPLIT_GEMV = Gemv(max_unsplit_k=0)
# Split in two, a row of up to this length needs only one warp. That makes the several sums of a
# GEMV with a fused norm much faster.
SHORT_ROW = 1024
LARGE_MATRIX = 24e6  # This counts weights.


@dataclass(frozen=True)
class Modules:
    """The weights of one subgraph, with a method for each kind of module that uses them."""

    config: ModelConfig
    dtype: DType
    vectors: dict[str, Value]  # The keys are tensor names, such as "layer.qkv.bias".
    matrices: dict[str, Matrix]  # The keys are module names.
    matmul: MatmulLowering
    tokens: int | str  # The number of tokens, or the name of that axis if it is dynamic.
    calls: list[Call] = field(default_factory=list)  # The kernel calls that were recorded so far.

    @property
    def uses_gemv(self) -> bool:
        return isinstance(self.matmul, Gemv)

    def materialize(self, x: Value) -> Value:
        """Keep TensorRT from fusing `x` into a GEMV that reads it.

        Use this if `x` is costly to compute or has a second reader. The GEMV would otherwise
        compute and store `x` again for each of its outputs.
        """
        return fusion_barrier(x) if self.uses_gemv else x

    def embed(self, token_ids: Value) -> Value:
        """Look up the embeddings of tokens."""
        x = self.matrices["embedding"].lookup(token_ids)
        if self.config.tied:  # The matrix is stored as the LM head needs it. See `stored_tensors`.
            if column_scales := self.vectors.get("head.column_scales"):
                x *= column_scales
            x += self.vectors["head.mean"]
        return x

    def norm(
        self, x: Value, module: str, materialize: bool = False, gain: str | None = None
    ) -> Value:
        """Apply LayerNorm or RMSNorm over the last axis. `gain` overrides `config.norm_gain`."""
        if self.config.norm == "layer":
            x -= x.mean()
        x = self._apply_gain(x / self._deviation((x * x).mean()), module, gain)
        if bias := self.vectors.get(f"{module}.bias"):
            x += bias
        has_two_readers = self.config.block in ("post_norm", "parallel")
        return self.materialize(x) if materialize or has_two_readers else x

    def linear(self, x: Value, module: str, norm: str | None = None, headroom: int = 1) -> Value:
        """Apply the norm with the name `norm`, if there is one, and then a linear layer.

        If the matmul has a 16-bit result, that result is computed `headroom` times smaller.
        """
        if norm and self._fuses_norm(module):
            gemv = SPLIT_GEMV if self.config.hidden <= SHORT_ROW else UNSPLIT_GEMV
            return self.normed_gemvs(gemv, x, norm, module)[0]
        x = self._norm_for(module, x, norm)
        if self._needs_kernel(module):
            return self.kernel_linear(x, module, headroom)
        matrix = self.matrices[module]
        if self.uses_gemv or headroom == 1:
            y = self.matmul.linear(x, matrix)
        else:
            y = self.matmul.linear(x * (1 / headroom), matrix) * headroom
        return self._add_bias(y, module)

    def gate_and_up(self, x: Value, layer: str, norm: str | None) -> list[Value]:
        """Apply the norm, if there is one, and then a gated MLP's gate and up projections."""
        modules = f"{layer}.gate", f"{layer}.up"
        merged = f"{layer}.gate_up"
        if norm and all(map(self._fuses_norm, modules)):
            # Two GEMVs in one kernel have enough loads in flight without a split.
            return self.normed_gemvs(UNSPLIT_GEMV, x, norm, *modules)

        gate, up = (self.matrices[module] for module in modules)
        n, k = gate.shape
        x = self._norm_for(modules[0], x, norm)
        if any(map(self._needs_kernel, modules)):
            if merged not in self.matrices:
                return [self.linear(x, module) for module in modules]
            results = self.kernel_linear(x, merged).split(1, 2 * n, 2)
        elif self.uses_gemv:
            results = [UNSPLIT_GEMV.linear(x, matrix) for matrix in (gate, up)]
        else:
            # This must be one GEMM. Given two, TensorRT-RTX 1.6 fuses the gating into the second,
            # and on Hopper that kernel has a race which corrupts a few values.
            matrix = self.matrices.get(merged)
            if matrix is None:
                matrix = Matrix({"weight": gate.weight.concat(0, up.weight)}, (2 * n, k))
            results = self.matmul.linear(x, matrix).split(1, 2 * n, 2)
        return list(map(self._add_bias, results, modules))

    def kernel_linear(
        self,
        x: Value,
        module: str,
        headroom: int = 1,
        experts: Experts | None = None,
        routing_weights: Value | None = None,
    ) -> Value:
        """Apply a linear layer with our own kernel: a quantized matmul or an MoE matmul.

        With `experts`, a token's row of the result has the outputs of its top-k experts side by
        side. With `routing_weights`, its row of `x` has their inputs side by side too, and each
        expert's output is multiplied by its routing weight.
        """
        matrix = self.matrices[module]
        out_features, in_features = matrix.shape
        top_k = 1
        if experts:
            out_features //= experts.count
            top_k = experts.chosen
        if input_scales := matrix.tensors.get("input_scales"):
            width = in_features * (top_k if routing_weights else 1)
            x = (x.reshape(-1, in_features) * input_scales).reshape(-1, width)
        if matrix.packing and matrix.packing.ordered:
            x = x.op("Gather", matrix.tensors["order"], axis=1)
            in_features = matrix.packing.ordered

        tensors = {part: tensor.name for part, tensor in matrix.tensors.items()}
        if f"{module}.bias" in self.vectors:
            tensors["bias"] = f"{module}.bias"
        if routing_weights:
            tensors["routing_weights"] = routing_weights.name
        matmul = Matmul(
            out_features=out_features,
            in_features=in_features,
            packing=matrix.packing,
            bias_scale=1 / headroom if "bias" in tensors else 0,
            experts=experts,
            applies_routing_weights=routing_weights is not None,
            quantizes_input=quantizes_input(matrix.packing, experts, self.tokens),
        )
        if headroom != 1:
            x *= 1 / headroom
        y = self.call_kernel(matmul, x.cast(self.dtype), out_features * top_k, tensors)
        return y if headroom == 1 else y * headroom

    def call_kernel(
        self, operation: Operation, x: Value, width: int, tensors: dict[str, str]
    ) -> Value:
        """Record a kernel call on `x`. Its result, of `width` columns, is a new graph input."""
        out = x.graph.input(f"result{len(self.calls)}", x.dtype, [self.tokens, width])
        self.calls.append(Call(operation, {"x": x.name, "out": out.name, **tensors}))
        return out.cast(FLOAT32)

    def _needs_kernel(self, module: str) -> bool:
        """Tell whether a matmul is quantized and not the INT8 GEMV, which TensorRT runs."""
        packing = self.matrices[module].packing
        return packing is not None and not (packing == INT8 and self.uses_gemv)

    def _fuses_norm(self, module: str) -> bool:
        return self.uses_gemv and fuses_norm(self.config, self.matrices[module].packing)

    def _norm_for(self, module: str, x: Value, norm: str | None) -> Value:
        """Apply the norm, if there is one, that comes before the linear layer `module`."""
        if norm is None:
            return x
        return self.norm(x, norm, materialize=self.matrices[module].packing == INT8)

    def normed_gemvs(self, gemv: Gemv, x: Value, norm: str, *modules: str) -> list[Value]:
        """Compute `W @ norm(x)` for each module's matrix W, with the norm applied to the result:

            (W @ (x * gain) - mean(x) * (W @ gain)) / deviation(x) + W @ bias

        The threads of each output also sum x and its squares, which saves the norm's kernel.
        `W @ gain` and `W @ bias` are computed at load, and RMSNorm needs neither.
        """
        first = self.matrices[modules[0]]
        n, k = first.shape
        is_layer_norm = self.config.norm == "layer"
        # With both halves of a large matrix in one kernel, two outputs share the sums over x.
        can_halve = len(modules) == 1 and n % 2 == 0 and not is_layer_norm and not first.packing
        in_halves = can_halve and n * k > LARGE_MATRIX

        slices = gemv.split_input(x.broadcast(n // 2 if in_halves else n, k), first)
        x_times_gain = self._apply_gain(x, norm)
        variance = row_sums(values * values for values in slices) * (1 / k)
        if is_layer_norm:
            mean = row_sums(slices) * (1 / k)
            variance = (variance - mean * mean).op("Relu")
        deviation = self._deviation(variance)

        def normed_gemv(module: str, matrix: Matrix) -> Value:
            y = gemv.column(x_times_gain, matrix)
            if not is_layer_norm:
                return y / deviation
            tables = norm_table_names(module)
            times_gain, times_bias = (x.graph.input(name, FLOAT32, [n, 1]) for name in tables)
            return (y - mean * times_gain) / deviation + times_bias

        results = []
        for module in modules:
            matrices = first.row_halves() if in_halves else [self.matrices[module]]
            y, *rest = (normed_gemv(module, matrix) for matrix in matrices)
            results.append(self._add_bias(y.concat(0, *rest).reshape(1, n), module))
        return results

    def _deviation(self, variance: Value) -> Value:
        return (variance + self.config.norm_epsilon).op("Sqrt")

    def _apply_gain(self, x: Value, module: str, kind: str | None = None) -> Value:
        kind = kind or self.config.norm_gain
        if kind == "none":
            return x
        weight = self.vectors[f"{module}.weight"].cast(FLOAT32)
        return x * (weight if kind == "weight" else weight + 1)

    def _add_bias(self, x: Value, module: str) -> Value:
        bias = self.vectors.get(f"{module}.bias")
        return x if bias is None else self.matmul.epilogue(add, x, bias)
