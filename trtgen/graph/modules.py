"""The model's norms and linear layers, by the names of their weights."""

import math
from dataclasses import dataclass
from operator import add, truediv

from trtgen.graph.builder import FLOAT32, Value
from trtgen.graph.inputs import ALIGNMENT
from trtgen.graph.products import Products, Reductions, Size, computed_once
from trtgen.models.spec import Spec


@dataclass(frozen=True)
class Modules:
    spec: Spec
    weights: dict[str, Value]
    sizes: dict[str, Size]
    products: Products

    @property
    def one_token(self) -> bool:
        return isinstance(self.products, Reductions)

    @property
    def norms_late(self) -> bool:
        """Whether a product's kernel also sums the squares for the norm before it, and divides.

        That saves a kernel. It needs a residual stream that a product's kernel has stored.
        """
        return self.one_token and self.spec.norm == "rms" and self.spec.block == "pre_norm"

    def norm(self, x: Value, module: str) -> Value:
        if self.spec.norm == "layer":
            x -= x.mean()
        x = self._gained(x / self._root((x * x).mean()), module)
        bias = self.weights.get(f"{module}.bias")
        x = x if bias is None else x + bias
        # In these blocks it has two readers, and a product would store it again for each output.
        shared = self.spec.block in ("post_norm", "parallel")
        return computed_once(x) if shared and self.one_token else x

    def linear(self, x: Value, module: str, norm: str | None = None, headroom: int = 1) -> Value:
        """`norm` comes first. The product is computed `headroom` times smaller than it is."""
        weight, size = self.weights[f"{module}.weight"], self.sizes[f"{module}.weight"]
        if headroom == 1:
            (y,) = self._multiply(self.products, x, norm, size, weight)
        else:
            y = self.products.linear(x * (1 / headroom), weight, size) * headroom
        return self._biased(y, module)

    def gate_and_up(self, x: Value, layer: str, norm: str | None) -> list[Value]:
        modules, (n, k) = (f"{layer}.gate", f"{layer}.up"), self.sizes[f"{layer}.up.weight"]
        gate, up = (self.weights[f"{module}.weight"] for module in modules)
        if self.one_token:  # two sums in one kernel have enough to load
            halves = self._multiply(Reductions(math.inf), x, norm, (n, k), gate, up)
            return list(map(self._biased, halves, modules))
        # One matrix product. Given two, TensorRT-RTX 1.6 fuses the gating into the second, and on
        # Hopper that kernel has a race which corrupts a few values.
        if n * k * gate.dtype.itemsize % ALIGNMENT:  # padding lies between them
            weight = gate.concat(0, up)
        else:
            weight = x.graph.input(f"{layer}.gate_up.weight", gate.dtype, [2 * n, k])
        (both,) = self._multiply(self.products, x, norm, (2 * n, k), weight)
        return list(map(self._biased, both.split(1, 2 * n, 2), modules))

    def _multiply(
        self, products: Products, x: Value, norm: str | None, size: Size, *weights: Value
    ) -> list[Value]:
        if not (norm and self.norms_late):
            x = self.norm(x, norm) if norm else x
            return [products.linear(x, weight, size) for weight in weights]
        squares = products.linear(x, x.broadcast(*size), size)  # the same for each output
        root = products.then(lambda total: self._root(total * (1 / size[1])), squares)
        x = self._gained(x, norm)
        return [products.then(truediv, products.linear(x, each, size), root) for each in weights]

    def _root(self, mean_square: Value) -> Value:
        return (mean_square + self.spec.norm_epsilon).op("Sqrt")

    def _gained(self, x: Value, module: str) -> Value:
        if self.spec.norm_gain == "none":
            return x
        gain = self.weights[f"{module}.weight"].cast(FLOAT32)
        return x * (gain if self.spec.norm_gain == "weight" else gain + 1)

    def _biased(self, x: Value, module: str) -> Value:
        bias = self.weights.get(f"{module}.bias")
        return x if bias is None else self.products.then(add, x, bias)
