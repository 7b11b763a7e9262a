"""The decoder as one ONNX graph of a fixed shape.

Matrices and cache are inputs in the engine's precision. Everything between two products, the
residual stream, norms and softmax among it, is FP32.
"""

from dataclasses import replace
from operator import add

import numpy as np
import onnx

from trtgen.graph.attention import MASKED, Attention
from trtgen.graph.builder import FLOAT32, Graph, Value
from trtgen.graph.inputs import Precision, Stored, stored_tensors
from trtgen.graph.matrix import matrices_of
from trtgen.graph.modules import Modules
from trtgen.graph.products import Matrices, Reductions, column_of_sums, computed_once, products_for
from trtgen.graph.shapes import Shape
from trtgen.models.spec import Spec

# A model's largest values pass through the MLP's last product, so we scale them down by this.
HEADROOM = 16
WIDE = 2048  # from this hidden size on, a batch's embedding pays for a kernel of its own


def decoder_graph(
    spec: Spec, precision: Precision, capacity: int, shape: Shape, vocabulary: int | None = None
) -> onnx.ModelProto:
    """A draft takes the tokens and gives the logits of another model's `vocabulary`."""
    return Decoder(spec, precision, capacity, shape).write(vocabulary or spec.vocabulary)


class Decoder:
    def __init__(self, spec: Spec, precision: Precision, capacity: int, shape: Shape) -> None:
        self.spec, self.shape = spec, shape
        self.graph = graph = Graph(str(shape))
        count = shape.rows * shape.tokens

        tensors = stored_tensors(spec, precision)
        for part in precision.parts:
            dtype, (padded, width) = tensors[f"embedding.{part}"]
            rows = spec.vocabulary if shape.outputs == 1 else padded
            tensors[f"head.{part}"] = Stored(dtype, (rows, width))
        self.weights = {name: graph.input(name, *tensor) for name, tensor in tensors.items()}
        self.matrices = matrices_of(self.weights, tensors, precision.dtype)
        # Scoring runs in every build, on the CPU, where cutting a product only costs time.
        products = Matrices() if shape.kind == "score" else products_for(count)
        self.modules = Modules(spec, self.weights, self.matrices, precision.quantized, products)
        self.tokens = graph.input("tokens", np.int64, [count])
        starts = graph.input("positions", np.int64, [shape.rows])
        # The index of the last token in a row's chunk that is not padding.
        self.last = graph.input("last", np.int64, [shape.rows]) if shape.padded else None
        self.attention = Attention(spec, precision.dtype, capacity, shape, starts, self.last)

    def write(self, vocabulary: int) -> onnx.ModelProto:
        spec, shape = self.spec, self.shape
        if (lacking := vocabulary - spec.vocabulary) > 0:
            self.tokens = self.tokens.op("Min", self.graph.constant(spec.vocabulary - 1))
        states = [x := self.embed()]  # [tokens, hidden]
        for index in range(spec.layers):
            states.append(x := self.layer(x, index))

        if shape.kind == "score":
            hidden = states[0].op("Concat", *states[1:], name="hidden", axis=0)
            self.graph.output(hidden, [len(states) * shape.tokens, spec.hidden])
        logits = self.head(x).capped(spec.logit_cap)
        if lacking > 0:
            never = self.graph.constant(np.full((shape.outputs, lacking), MASKED), FLOAT32)
            logits = logits.concat(1, never)
        elif lacking < 0:
            logits = logits.slice(1, 0, vocabulary)
        self.graph.output(logits.op("Identity", name="logits"), [shape.outputs, vocabulary])
        return self.graph.model

    def embed(self) -> Value:
        x = self.matrices["embedding"].take(self.tokens)
        if self.spec.tied:
            scales = self.weights.get("head.column_scales")
            x = (x * scales if scales else x) + self.weights["head.mean"]
        if self.spec.embedding_scale != 1:
            x *= self.spec.embedding_scale
        if self.spec.embedding_width:
            x = self.modules.linear(x, "project_in")
        if self.spec.rope is None:
            positions = self.attention.positions()
            if self.shape.kind == "trial":  # an idle row may run past the model's last
                positions = positions.op("Min", self.graph.constant(self.spec.max_positions - 1))
            x += self.weights["position_embedding.weight"].take(positions)
        if self.modules.one_token:  # a product would store the lookups again for each output
            apart = self.modules.late or self.spec.block == "post_norm"
        else:  # fused into a norm, the lookups run one after another
            apart = self.shape.kind == "decode" and self.spec.hidden >= WIDE
        return computed_once(x) if apart else x

    def layer(self, x: Value, index: int) -> Value:
        layer, block = f"layers.{index}", self.spec.block

        def before(branch: str) -> str | None:
            return None if block == "post_norm" else f"{layer}.{branch}_norm"

        def join(x: Value, output: Value, branch: str) -> Value:
            if block == "sandwich":
                return x + self.modules.norm(output, f"{layer}.{branch}_output_norm")
            x = self.modules.products.then(add, output, x)
            return self.modules.norm(x, f"{layer}.{branch}_norm") if block == "post_norm" else x

        qkv = self.modules.linear(x, f"{layer}.qkv", before("attention"))
        mixed = self.attention(qkv, index, self.modules.norm)
        _, rows, tokens, _ = self.shape
        if self.shape.outputs < rows * tokens and index == self.spec.layers - 1:
            assert self.last  # only that token matters now
            ends = self.last + self.graph.constant(np.arange(rows) * tokens)
            x, mixed = x.take(ends), mixed.take(ends)
            self.modules = replace(self.modules, products=products_for(rows))
        attended = join(x, self.modules.linear(mixed, f"{layer}.out"), "attention")
        output = self.mlp(x if block == "parallel" else attended, layer, before("mlp"))
        return join(attended, output, "mlp")

    def mlp(self, x: Value, layer: str, norm: str | None) -> Value:
        modules, then = self.modules, self.modules.products.then
        if self.spec.gated:
            x = then(
                lambda gate, up: self.activate(gate) * up, *modules.gate_and_up(x, layer, norm)
            )
        else:
            x = then(self.activate, modules.linear(x, f"{layer}.up", norm))
        return modules.linear(x, f"{layer}.down", headroom=1 if modules.one_token else HEADROOM)

    def head(self, x: Value) -> Value:
        if self.spec.final_norm:
            x = self.modules.norm(x, "final_norm")
        if self.spec.embedding_width:
            x = self.modules.linear(x, "project_out")
        head, mean = self.matrices["head"], self.weights["head.mean"].cast(FLOAT32)
        if scales := self.weights.get("head.column_scales"):
            x, mean = x * scales, mean / scales
        common = (x * mean).sum(1).expand(1)  # its kernel also stores x for the product
        if not self.modules.one_token:
            return Matrices().linear(x, head).slice(1, 0, self.spec.vocabulary) + common
        products = Reductions(longest_whole=0)  # with so many rows, even short ones are cut
        if head.scales or head.dtype == FLOAT32:
            return products.linear(x, head) + common
        # Multiply first and cut afterwards, or TensorRT splits the norm into two kernels.
        # In FP32 that would pull the norm into the product, to be repeated for each logit.
        return column_of_sums(products.pieces(x * head.stored, head)).reshape(1, -1) + common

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
