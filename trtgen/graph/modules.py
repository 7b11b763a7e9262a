"""The model's norms and linear layers, by the names of their weights."""

import math
from dataclasses import dataclass, field
from operator import add

from trtgen.graph.builder import FLOAT32, DType, Value
from trtgen.graph.calls import Call, Matmul, Route
from trtgen.graph.matmuls import Products, Reductions, column_of_sums, computed_once
from trtgen.graph.matrix import Matrix
from trtgen.graph.packing import INT8
from trtgen.graph.tables import norm_terms, norms_late
from trtgen.models.config import Experts, ModelConfig

SHORT_ROW = 1024  # in halves it needs only one warp, whose several sums are much quicker
LARGE = 24e6  # weights
WHOLE = Reductions(longest_whole=math.inf)


@dataclass(frozen=True)
class Modules:
    config: ModelConfig
    dtype: DType
    weights: dict[str, Value]
    matrices: dict[str, Matrix]
    products: Products
    tokens: int | str
    calls: list[Call] = field(default_factory=list)

    @property
    def one_token(self) -> bool:
        return isinstance(self.products, Reductions)

    def once(self, x: Value) -> Value:
        """For what one token's product reads, if that is costly or has other readers too."""
        return computed_once(x) if self.one_token else x

    def norm(self, x: Value, module: str, once: bool = False, gain: str | None = None) -> Value:
        """`gain` takes the place of the spec's `norm_gain`."""
        if self.config.norm == "layer":
            x -= x.mean()
        x = self._gained(x / self._root((x * x).mean()), module, gain)
        bias = self.weights.get(f"{module}.bias")
        x = x if bias is None else x + bias
        # In these blocks it has two readers, and a product would store it again for each output.
        return self.once(x) if once or self.config.block in ("post_norm", "parallel") else x

    def linear(self, x: Value, module: str, norm: str | None = None, headroom: int = 1) -> Value:
        """`norm` comes first. A result in 16 bits is computed `headroom` times smaller."""
        if norm and self._late(module):
            products = Reductions(0) if self.config.hidden <= SHORT_ROW else WHOLE
            return self._norm_afterwards(products, x, norm, module)[0]
        x = self._normed(x, norm, module)
        if self._needs_kernel(module):
            return self.in_kernel(x, module, headroom)
        if self.one_token or headroom == 1:
            return self._biased(self.products.linear(x, self.matrices[module]), module)
        y = self.products.linear(x * (1 / headroom), self.matrices[module])
        return self._biased(y * headroom, module)

    def gate_and_up(self, x: Value, layer: str, norm: str | None) -> list[Value]:
        modules, both = (f"{layer}.gate", f"{layer}.up"), f"{layer}.gate_up"
        gate, up = (self.matrices[module] for module in modules)
        if norm and all(map(self._late, modules)):  # two sums in one kernel have enough to load
            return self._norm_afterwards(WHOLE, x, norm, *modules)
        x, (n, k) = self._normed(x, norm, modules[0]), gate.size
        if any(map(self._needs_kernel, modules)):
            if both not in self.matrices:
                return [self.linear(x, module) for module in modules]
            halves = self.in_kernel(x, both).split(1, 2 * n, 2)
        elif self.one_token:
            halves = [WHOLE.linear(x, matrix) for matrix in (gate, up)]
        else:
            # One matrix product. Given two, TensorRT-RTX 1.6 fuses the gating into the second,
            # and on Hopper that kernel has a race which corrupts a few values.
            joined = self.matrices.get(both)
            joined = joined or Matrix({"weight": gate.stored.concat(0, up.stored)}, (2 * n, k))
            halves = self.products.linear(x, joined).split(1, 2 * n, 2)
        return list(map(self._biased, halves, modules))

    def in_kernel(
        self,
        x: Value,
        module: str,
        headroom: int = 1,
        experts: Experts | None = None,
        shares: Value | None = None,
    ) -> Value:
        """A product in our own kernel. A token's results from its experts lie side by side.

        With `shares`, so do their inputs, and each result is multiplied by its expert's share.
        """
        matrix = self.matrices[module]
        (rows, columns), packing = matrix.size, matrix.packing
        if packing and packing.ordered:
            x, columns = x.op("Gather", matrix.parts["order"], axis=1), packing.ordered
        weights = {name: part.name for name, part in matrix.parts.items()}
        if has_bias := f"{module}.bias" in self.weights:
            weights["bias"] = f"{module}.bias"
        if shares:
            weights["shares"] = shares.name
        rows //= experts.count if experts else 1
        product = Matmul(rows, columns, packing, has_bias / headroom, experts, not shares)
        x = (x if headroom == 1 else x * (1 / headroom)).cast(self.dtype)
        y = self.call(product, x, rows * (experts.chosen if experts else 1), weights)
        return y if headroom == 1 else y * headroom

    def call(
        self, operation: Matmul | Route, x: Value, width: int, weights: dict[str, str]
    ) -> Value:
        out = x.graph.input(f"result{len(self.calls)}", x.dtype, [self.tokens, width])
        self.calls.append(Call(operation, {"x": x.name, "out": out.name, **weights}))
        return out.cast(FLOAT32)

    def _needs_kernel(self, module: str) -> bool:
        packing = self.matrices[module].packing
        return bool(packing) and not (packing == INT8 and self.one_token)

    def _late(self, module: str) -> bool:
        return self.one_token and norms_late(self.config, self.matrices[module].packing)

    def _normed(self, x: Value, norm: str | None, module: str) -> Value:
        return self.norm(x, norm, once=self.matrices[module].packing == INT8) if norm else x

    def _norm_afterwards(
        self, products: Reductions, x: Value, norm: str, *modules: str
    ) -> list[Value]:
        """W norm(x) as (W (x gain) - mean(x) W gain) / deviation(x) + W bias.

        Each output's threads sum x and its squares beside their product, which saves a kernel.
        """
        n, k = (first := self.matrices[modules[0]]).size
        centred = self.config.norm == "layer"
        # Two rows then share the work on `x`, as those of two modules do.
        halved = len(modules) == 1 and n * k > LARGE and not (centred or first.packing or n % 2)
        pieces = products.pieces(x.broadcast(n // 2 if halved else n, k), first)
        gained = self._gained(x, norm)
        variance = column_of_sums(piece * piece for piece in pieces) * (1 / k)
        if centred:
            mean = column_of_sums(pieces) * (1 / k)
            variance = (variance - mean * mean).op("Relu")
        deviation = self._root(variance)

        def normed(module: str, matrix: Matrix) -> Value:
            y = products.column(gained, matrix)
            if not centred:
                return y / deviation
            gains, biases = (x.graph.input(name, FLOAT32, [n, 1]) for name in norm_terms(module))
            return (y - mean * gains) / deviation + biases

        results = []
        for module in modules:
            parts = first.halves() if halved else [self.matrices[module]]
            y, *rest = (normed(module, part) for part in parts)
            results.append(self._biased(y.concat(0, *rest).reshape(1, n), module))
        return results

    def _root(self, mean_square: Value) -> Value:
        return (mean_square + self.config.norm_epsilon).op("Sqrt")

    def _gained(self, x: Value, module: str, kind: str | None = None) -> Value:
        if (kind := kind or self.config.norm_gain) == "none":
            return x
        gain = self.weights[f"{module}.weight"].cast(FLOAT32)
        return x * (gain if kind == "weight" else gain + 1)

    def _biased(self, x: Value, module: str) -> Value:
        bias = self.weights.get(f"{module}.bias")
        return x if bias is None else self.products.then(add, x, bias)
