"""The decoder as one ONNX graph of a fixed shape.

Matrices and cache are inputs in the engine's precision. Everything between two products, the
residual stream, norms and softmax among it, is FP32.
"""

import numpy as np
import onnx

from trtgen.graph.attention import Attention
from trtgen.graph.builder import FLOAT32, DType, Graph, Value
from trtgen.graph.inputs import ALIGNMENT, stored_shapes
from trtgen.graph.products import Matrices, Reductions, computed_once, products_for
from trtgen.graph.shapes import Shape
from trtgen.models.spec import Spec

# A model's largest values pass through the MLP's last product, so we scale them down by this.
HEADROOM = 16
# From this many weights on, a product gains more from `computed_once` than its launch costs.
WORTH_A_KERNEL = 2**22


def decoder_graph(spec: Spec, dtype: DType, capacity: int, shape: Shape) -> onnx.ModelProto:
    return Decoder(spec, dtype, capacity, shape).write()


class Decoder:
    def __init__(self, spec: Spec, dtype: DType, capacity: int, shape: Shape) -> None:
        self.spec, self.dtype, self.shape = spec, dtype, shape
        self.graph = graph = Graph(str(shape))
        self.count = shape.rows * shape.tokens  # of the tokens in the residual stream

        sizes = stored_shapes(spec)
        head_rows = spec.vocabulary if shape.outputs == 1 else sizes["embedding.weight"][0]
        sizes["head.weight"] = head_rows, *sizes["head.mean"]
        self.weights = {name: graph.input(name, dtype, size) for name, size in sizes.items()}
        self.tokens = graph.input("tokens", np.int64, [self.count])
        starts = graph.input("positions", np.int64, [shape.rows])
        # The index of the last token in a chunk that is not padding.
        self.last = None if shape.kind == "decode" else graph.input("last", np.int64, [1])
        self.attention = Attention(spec, dtype, capacity, shape, starts, self.last)

    def write(self) -> onnx.ModelProto:
        spec, shape = self.spec, self.shape
        states = [x := self.embed()]  # [tokens, hidden]
        for index in range(spec.layers):
            states.append(x := self.layer(x, index))

        if shape.kind == "score":
            hidden = states[0].op("Concat", *states[1:], name="hidden", axis=0)
            self.graph.output(hidden, [len(states) * shape.tokens, spec.hidden])
        logits = self.head(x).capped(spec.logit_cap).op("Identity", name="logits")
        self.graph.output(logits, [shape.outputs, spec.vocabulary])
        return self.graph.model

    def embed(self) -> Value:
        x = self.weights["embedding.weight"].take(self.tokens).cast(FLOAT32)
        if self.spec.tied:
            x += self.weights["head.mean"]
        if self.spec.embedding_scale != 1:
            x *= self.spec.embedding_scale
        if self.spec.embedding_width:
            x = self.linear(x, "project_in")
        if self.spec.rope is None:
            x += self.weights["position_embedding.weight"].take(self.attention.positions())
        return x

    def layer(self, x: Value, index: int) -> Value:
        layer, block = f"layers.{index}", self.spec.block

        def enter(x: Value, branch: str) -> Value:
            return x if block == "post_norm" else self.norm(x, f"{layer}.{branch}_norm")

        def join(x: Value, output: Value, branch: str) -> Value:
            if block == "sandwich":
                output = self.norm(output, f"{layer}.{branch}_output_norm")
            x += output
            return self.norm(x, f"{layer}.{branch}_norm") if block == "post_norm" else x

        mixed = self.attention(self.linear(enter(x, "attention"), f"{layer}.qkv"), index, self.norm)
        if self.shape.kind == "prefill" and index == self.spec.layers - 1:  # one token matters now
            assert self.last
            x, mixed, self.count = x.take(self.last), mixed.take(self.last), 1
        attended = join(x, self.linear(mixed, f"{layer}.out"), "attention")
        output = self.mlp(enter(x if block == "parallel" else attended, "mlp"), layer)
        return join(attended, output, "mlp")

    def head(self, x: Value) -> Value:
        if self.spec.final_norm:
            x = self.norm(x, "final_norm")
        if self.spec.embedding_width:
            x = self.linear(x, "project_out")
        weight = self.weights["head.weight"]
        common = (x * self.weights["head.mean"]).sum(1).expand(1)
        if self.count == 1:
            return Reductions().linear(computed_once(x), weight) + common
        return Matrices().linear(x, weight).slice(1, 0, self.spec.vocabulary) + common

    def mlp(self, x: Value, layer: str) -> Value:
        if self.spec.gated:
            gate, up = self.gate_and_up(x, layer)
            x = self.activate(gate) * up
        else:
            x = self.activate(self.linear(x, f"{layer}.up"))
        if self.count > 1:
            return self.linear(x, f"{layer}.down", headroom=HEADROOM)
        large = self.spec.hidden * self.spec.intermediate >= WORTH_A_KERNEL
        return self.linear(computed_once(x) if large else x, f"{layer}.down")

    def gate_and_up(self, x: Value, layer: str) -> tuple[Value, Value]:
        gate, up, size = f"{layer}.gate", f"{layer}.up", self.spec.intermediate
        if self.count == 1:
            return self.linear(x, gate), self.linear(x, up)
        # One matrix product. Given two, TensorRT-RTX 1.6 fuses the gating into the second, and on
        # Hopper that kernel has a race which corrupts a few values.
        if size * self.spec.hidden * self.dtype.itemsize % ALIGNMENT:  # padding lies between them
            weight = self.weights[f"{gate}.weight"].concat(0, self.weights[f"{up}.weight"])
        else:
            weight = self.graph.input(
                f"{layer}.gate_up.weight", self.dtype, [2 * size, self.spec.hidden]
            )
        both = Matrices().linear(x, weight)
        return self.biased(both.slice(1, 0, size), gate), self.biased(
            both.slice(1, size, 2 * size), up
        )

    def activate(self, x: Value) -> Value:
        match self.spec.activation:
            case "gelu":
                return x.op("Gelu")
            case "gelu_tanh":
                return x.op("Gelu", approximate="tanh")
            case "relu":
                return x.op("Relu")
            case "silu":
                return x * x.op("Sigmoid")

    def norm(self, x: Value, module: str) -> Value:
        if self.spec.norm == "layer":
            x -= x.mean()
        x /= ((x * x).mean() + self.spec.norm_epsilon).op("Sqrt")
        if self.spec.norm_gain == "none":
            return x
        gain = self.weights[f"{module}.weight"].cast(FLOAT32)
        return self.biased(x * (gain if self.spec.norm_gain == "weight" else gain + 1), module)

    def linear(self, x: Value, module: str, headroom: int = 1) -> Value:
        product, weight = products_for(self.count).linear, self.weights[f"{module}.weight"]
        y = product(x, weight) if headroom == 1 else product(x * (1 / headroom), weight) * headroom
        return self.biased(y, module)

    def biased(self, x: Value, module: str) -> Value:
        bias = self.weights.get(f"{module}.bias")
        return x if bias is None else x + bias
