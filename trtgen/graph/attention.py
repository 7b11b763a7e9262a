"""Attention over a window of the cache."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from trtgen.graph.builder import FLOAT32, DType, Value
from trtgen.graph.cache import Cache
from trtgen.graph.inputs import cache_names
from trtgen.graph.products import matrix_product
from trtgen.graph.shapes import Shape
from trtgen.models.spec import Rope, Spec

MASKED = -1e30
MANY_KEYS, MAX_FUSED = 2048, 8
FEW_TERMS = 2**20
FEW_TOKENS = 16


class Attention:
    """`starts` holds the position of each row's first token, and `last` is as in the decoder."""

    def __init__(
        self,
        spec: Spec,
        dtype: DType,
        capacity: int,
        shape: Shape,
        starts: Value,
        last: Value | None,
    ) -> None:
        self.spec, self.capacity, self.shape = spec, capacity, shape
        self.graph, self.starts, self.last = starts.graph, starts, last
        self.group = spec.heads // spec.kv_heads
        self.sums_by_query = shape.rows * shape.window >= MANY_KEYS and 1 < self.group <= MAX_FUSED

        large_group = self.group > MAX_FUSED and shape.rows * shape.window >= 4 * MANY_KEYS
        self.as_matrices = shape.tokens > 1 or large_group

        queries = self.positions(repeats=self.group).reshape(shape.rows, 1, -1, 1)
        columns = self.graph.constant(np.arange(shape.window))
        self.cache = Cache(spec, dtype, capacity, shape, starts, columns)
        self.visible = columns.op("LessOrEqual", queries, dtype=bool)
        self.nearby = self.visible  # what the sliding layers see
        if spec.sliding_window and spec.sliding_window < shape.window:
            recent = (columns + spec.sliding_window).op("Greater", queries, dtype=bool)
            self.nearby = self.visible.op("And", recent)
        self.rotations = {name: self.rotation(name, rope) for name, rope in spec.ropes.items()}

    def positions(self, repeats: int = 1) -> Value:
        """A chunk's padding repeats its last token in the same position, so it cannot overflow."""
        if self.shape.kind == "decode":
            return self.starts
        indices = self.graph.constant(np.tile(np.arange(self.shape.tokens), repeats))
        if self.last:
            indices = indices.op("Min", self.last.expand(1))
        return (self.starts.expand(1) + indices).reshape(-1)

    def rotation(self, name: str, rope: Rope) -> list[Value]:
        """The cosines and sines for each token."""
        rows, size = self.positions(), [self.capacity, 2 * len(rope.frequencies)]
        if rope.switches_within(self.capacity):
            is_long = self.length.op(
                "Greater", self.graph.constant(rope.threshold or 0), dtype=bool
            )
            rows, size[0] = rows + is_long.cast(np.int64) * self.capacity, 2 * self.capacity
        tables = (self.graph.input(f"{name}.{part}", FLOAT32, size) for part in ("cos", "sin"))
        return [table.take(rows).expand(1) for table in tables]

    @cached_property
    def length(self) -> Value:
        """Of each token's sequence. In a prompt, that is the whole prompt."""
        if self.shape.in_entry:
            return self.graph.input("length", np.int64, [1])
        return self.positions() + 1

    def __call__(self, qkv: Value, layer: int, norm: Callable[[Value, str], Value]) -> Value:
        heads, kv_heads, dim = self.spec.heads, self.spec.kv_heads, self.spec.head_dim
        _, rows, tokens, _ = self.shape
        qkv = qkv.reshape(-1, heads + 2 * kv_heads, dim)
        sliding = layer in self.spec.sliding_layers
        q, k = qkv.slice(1, 0, heads), qkv.slice(1, heads, heads + kv_heads)
        if self.spec.qk_norm:
            q, k = norm(q, f"layers.{layer}.query_norm"), norm(k, f"layers.{layer}.key_norm")
        q, k = self.rotate(q, sliding) * self.spec.attention_scales[layer], self.rotate(k, sliding)
        v = qkv.slice(1, heads + kv_heads, heads + 2 * kv_heads)
        q, k, v = (x.reshape(rows, tokens, -1, dim).transpose(0, 2, 1, 3) for x in (q, k, v))

        # Values lie position last, so that both products run along contiguous memory.
        keys_name, values_name = cache_names(layer)
        keys = self.cache.window(keys_name, k, axis=2)
        values = self.cache.window(values_name, v.transpose(0, 1, 3, 2), axis=3)

        # The heads that share a key become more queries for it, so the cache is never repeated.
        scores = self.scores(q.reshape(rows, kv_heads, -1, dim), keys)
        scores = scores.capped(self.spec.attention_cap)
        visible = self.nearby if sliding else self.visible
        scores = visible.op("Where", scores, self.graph.constant(MASKED, FLOAT32), dtype=FLOAT32)
        return self.by_token(self.mix(scores, values)).reshape(-1, heads * dim)

    def by_token(self, mixed: Value) -> Value:
        """From [rows, heads, tokens, dim] to [rows, tokens, heads, dim]."""
        (_, rows, tokens, _), heads, dim = self.shape, self.spec.heads, self.spec.head_dim
        if rows == 1 or tokens == 1:
            return mixed.reshape(rows, heads, tokens, dim).transpose(0, 2, 1, 3)
        # Here TensorRT-RTX 1.6 can get a transpose wrong, and put the tokens before the rows.
        order = np.arange(rows * heads * tokens).reshape(rows, heads, tokens).transpose(0, 2, 1)
        return mixed.reshape(-1, dim).take(self.graph.constant(order.ravel()))

    def scores(self, queries: Value, keys: Value) -> Value:
        if self.as_matrices and self.spec.large_scores:
            return queries.op("MatMul", keys.cast(FLOAT32).transpose(0, 1, 3, 2))
        if self.as_matrices:
            return matrix_product("MatMul", queries, keys.transpose(0, 1, 3, 2))
        if self.sums_by_query:
            return self.sum_for_each_query(queries, keys)
        return (queries.expand(3) * keys.expand(2)).sum(4)

    def mix(self, scores: Value, values: Value) -> Value:
        """The values, weighted by the softmax of the scores."""
        _, rows, tokens, window = self.shape
        if self.as_matrices:
            if tokens > FEW_TOKENS:
                weights = scores.op("Softmax", axis=-1)
            else:  # spelled out, or TensorRT's fused attention would take it on a few blocks
                weights = _exponentials(scores, axis=3)
                weights *= weights.sum(3).expand(3).op("Reciprocal")
            return matrix_product("MatMul", weights, values.transpose(0, 1, 3, 2))
        if rows > 1 and self.sums_by_query:
            weights = _exponentials(scores, axis=3)
            return self.sum_for_each_query(weights, values) / weights.sum(3).expand(3)
        size = rows, self.spec.kv_heads, self.group, self.spec.head_dim, window
        scores = scores.expand(3)
        if math.prod(size) <= FEW_TERMS:  # a softmax for each output is quicker than a launch
            scores = scores.broadcast(*size)
        weights = _exponentials(scores, axis=4)
        return (weights * values.expand(2)).sum(4).expand(4) / weights.sum(4).expand(4)

    def sum_for_each_query(self, x: Value, cache: Value) -> Value:
        """TensorRT fuses these sums into one kernel, which reads the cache once for a group."""
        queries = x.split(2, self.group, self.group)
        first, *rest = ((query * cache).sum(3).expand(2) for query in queries)
        return first.concat(2, *rest)

    def rotate(self, x: Value, sliding: bool) -> Value:
        name = "sliding_rope" if sliding and self.spec.sliding_rope else "rope"
        if name not in self.rotations:
            return x
        (cos, sin), half = self.rotations[name], len(self.spec.ropes[name].frequencies)
        swapped = x.slice(2, half, 2 * half).concat(2, x.slice(2, 0, half))
        if 2 * half == self.spec.head_dim:
            return x * cos + swapped * sin
        turned = x.slice(2, 0, 2 * half) * cos + swapped * sin
        return turned.concat(2, x.slice(2, 2 * half, self.spec.head_dim))


def _exponentials(scores: Value, axis: int) -> Value:
    """A softmax before its division."""
    return (scores - scores.max(axis).expand(axis)).op("Exp")
