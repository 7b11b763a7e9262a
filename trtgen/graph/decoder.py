"""The decoder as one ONNX graph of a fixed shape.

Matrices and cache are inputs in the engine's precision. Everything between two products, the
residual stream, norms and softmax among it, is FP32.
"""

from dataclasses import replace
from operator import add

import numpy as np
import onnx

from trtgen.graph.attention import Attention
from trtgen.graph.builder import FLOAT32, DType, Graph, Value
from trtgen.graph.inputs import stored_shapes
from trtgen.graph.modules import Modules
from trtgen.graph.products import Matrices, Reductions, computed_once, products_for
from trtgen.graph.shapes import Shape
from trtgen.graph.tables import norms_late
from trtgen.models.spec import Spec

# A model's largest values pass through the MLP's last product, so we scale them down by this.
HEADROOM = 16


def decoder_graph(spec: Spec, dtype: DType, capacity: int, shape: Shape) -> onnx.ModelProto:
    return Decoder(spec, dtype, capacity, shape).write()


class Decoder:
    def __init__(self, spec: Spec, dtype: DType, capacity: int, shape: Shape) -> None:
        self.spec, self.shape = spec, shape
        self.graph = graph = Graph(str(shape))
        count = shape.rows * shape.tokens

        sizes = stored_shapes(spec)
        head_rows = spec.vocabulary if shape.outputs == 1 else sizes["embedding.weight"][0]
        sizes["head.weight"] = head_rows, *sizes["head.mean"]
        self.weights = {name: graph.input(name, dtype, size) for name, size in sizes.items()}
        # Scoring runs in every build, on the CPU, where cutting a product only costs time.
        products = Matrices() if shape.kind == "score" else products_for(count)
        self.modules = Modules(spec, self.weights, sizes, products)
        self.tokens = graph.input("tokens", np.int64, [count])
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
            x = self.modules.linear(x, "project_in")
        if self.spec.rope is None:
            x += self.weights["position_embedding.weight"].take(self.attention.positions())
        # A product that read these lookups would store them again for each of its outputs.
        meets_product = norms_late(self.spec) or self.spec.block == "post_norm"
        return computed_once(x) if self.modules.one_token and meets_product else x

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
        if self.shape.kind == "prefill" and index == self.spec.layers - 1:  # one token matters now
            assert self.last
            x, mixed = x.take(self.last), mixed.take(self.last)
            self.modules = replace(self.modules, products=products_for(1))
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
        weight, size = self.weights["head.weight"], self.modules.sizes["head.weight"]
        common = (x * self.weights["head.mean"]).sum(1).expand(1)
        if self.modules.one_token:  # the head has so many rows that even short ones are cut
            return Reductions(longest_whole=0).linear(x, weight, size) + common
        return Matrices().linear(x, weight, size).slice(1, 0, self.spec.vocabulary) + common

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
