"""The decoder as one ONNX graph of a fixed shape.

Weights and cache are inputs in the engine's precision. Everything between two products, the
residual stream, norms and softmax among it, is FP32.
"""

import numpy as np
import onnx

from trtgen.graph.builder import FLOAT32, DType, Graph, Value
from trtgen.graph.inputs import UPDATED, cache_names
from trtgen.graph.products import Matrices, Products, Reductions
from trtgen.graph.shapes import Shape
from trtgen.models.spec import Spec

MASKED = -1e30


def decoder_graph(spec: Spec, dtype: DType, capacity: int, shape: Shape) -> onnx.ModelProto:
    return Decoder(spec, dtype, capacity, shape).write()


class Decoder:
    def __init__(self, spec: Spec, dtype: DType, capacity: int, shape: Shape) -> None:
        self.spec, self.dtype, self.capacity, self.shape = spec, dtype, capacity, shape
        self.graph = graph = Graph(str(shape))
        self.products = self.products_for(shape.rows * shape.tokens)
        self.attention_products = self.products_for(shape.tokens)

        sizes = spec.weight_shapes()
        # A tied head is a second input at the same address. As one input it is copied every step.
        sizes.setdefault("head.weight", sizes["embedding.weight"])
        self.weights = {name: graph.input(name, dtype, size) for name, size in sizes.items()}
        self.tokens = graph.input("tokens", np.int64, [shape.rows * shape.tokens])
        self.starts = graph.input("positions", np.int64, [shape.rows])  # of each row's first token
        if shape.kind != "decode":
            self.last = graph.input("last", np.int64, [1])  # the index of the last real token

        self.positions = self.token_positions(repeats=1)
        queries = self.token_positions(repeats=spec.heads // spec.kv_heads)
        columns = graph.constant(np.arange(shape.window))
        self.visible = columns.op("LessOrEqual", queries.reshape(shape.rows, 1, -1, 1), dtype=bool)
        if spec.rope_frequencies is not None:
            tables = (graph.input(n, FLOAT32, [capacity, spec.head_dim]) for n in ("cos", "sin"))
            self.rotation = [t.take(self.positions).reshape(-1, 1, spec.head_dim) for t in tables]

    @staticmethod
    def products_for(tokens: int) -> Products:
        return Reductions() if tokens == 1 else Matrices()

    def token_positions(self, repeats: int) -> Value:
        """A chunk's padding repeats its last token in the same position, so it cannot overflow."""
        if self.shape.kind == "decode":
            return self.starts
        indices = self.graph.constant(np.tile(np.arange(self.shape.tokens), repeats))
        return self.starts + indices.op("Min", self.last)

    def write(self) -> onnx.ModelProto:
        spec, shape = self.spec, self.shape
        x = self.weights["embedding.weight"].take(self.tokens).cast(FLOAT32)  # [tokens, hidden]
        if spec.rope_frequencies is None:
            x += self.weights["position_embedding.weight"].take(self.positions)
        states = [x]
        for layer in range(spec.layers):
            x += self.attention(self.norm(x, f"layers.{layer}.attention_norm"), layer)
            x += self.mlp(self.norm(x, f"layers.{layer}.mlp_norm"), layer)
            states.append(x)

        if shape.kind == "prefill":
            x = x.take(self.last)
        elif shape.kind == "score":
            stacked = states[0].op("Concat", *states[1:], name="hidden", axis=0)
            self.graph.output(stacked, [len(states) * shape.tokens, spec.hidden])
        head = self.products_for(shape.outputs)
        logits = head.linear(self.norm(x, "final_norm"), self.weights["head.weight"])
        self.graph.output(logits.op("Identity", name="logits"), [shape.outputs, spec.vocabulary])
        return self.graph.model

    def attention(self, x: Value, layer: int) -> Value:
        heads, kv_heads, dim = self.spec.heads, self.spec.kv_heads, self.spec.head_dim
        rows, tokens = self.shape.rows, self.shape.tokens
        qkv = self.linear(x, f"layers.{layer}.qkv").reshape(-1, heads + 2 * kv_heads, dim)
        q = self.rotate(qkv.slice(1, 0, heads)) * self.spec.attention_scales[layer]
        k = self.rotate(qkv.slice(1, heads, heads + kv_heads))
        v = qkv.slice(1, heads + kv_heads, heads + 2 * kv_heads)
        q, k, v = (t.reshape(rows, tokens, -1, dim).transpose(0, 2, 1, 3) for t in (q, k, v))
        keys, values = map(self.cached, cache_names(layer), (k, v))

        # The heads that share a key become more queries for it, so the cache is never repeated.
        scores = self.attention_products.scores(q.reshape(rows, kv_heads, -1, dim), keys)
        masked = self.visible.op(
            "Where", scores, self.graph.constant(MASKED, FLOAT32), dtype=FLOAT32
        )
        mixed = self.attention_products.mix(masked.op("Softmax", axis=-1), values)
        mixed = mixed.reshape(rows, heads, tokens, dim).transpose(0, 2, 1, 3)
        return self.linear(mixed.reshape(-1, heads * dim), f"layers.{layer}.out")

    def cached(self, name: str, new: Value) -> Value:
        """Write `new` into the cache in place, and give the window that attention reads."""
        size = [self.shape.rows, self.spec.kv_heads, self.capacity, self.spec.head_dim]
        cache = self.graph.input(name, self.dtype, size)
        cache = cache.op(
            "TensorScatter", new.cast(self.dtype), self.starts, name=name + UPDATED, axis=2
        )
        self.graph.output(cache, size)
        return cache.slice(2, 0, self.shape.window)

    def rotate(self, x: Value) -> Value:
        if self.spec.rope_frequencies is None:
            return x
        half = self.spec.head_dim // 2
        cos, sin = self.rotation
        return x * cos + x.slice(2, half, 2 * half).concat(2, x.slice(2, 0, half)) * sin

    def mlp(self, x: Value, layer: int) -> Value:
        x, size = self.linear(x, f"layers.{layer}.up"), self.spec.intermediate
        if self.spec.gated:
            x = self.activate(x.slice(1, 0, size)) * x.slice(1, size, 2 * size)
        else:
            x = self.activate(x)
        return self.linear(x, f"layers.{layer}.down")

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
        return self.biased(x * self.weights[f"{module}.weight"], module)

    def linear(self, x: Value, module: str) -> Value:
        return self.biased(self.products.linear(x, self.weights[f"{module}.weight"]), module)

    def biased(self, x: Value, module: str) -> Value:
        bias = self.weights.get(f"{module}.bias")
        return x if bias is None else x + bias
