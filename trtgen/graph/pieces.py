"""The decoder's dense work as small ONNX graphs, the pieces. Attention runs between them.

    embedding, then for each layer qkv, (attention), mlp, and last select, final_norm and head

Weights are inputs, so all layers run the same pieces. Matrices are in the engine's precision.
Everything between two products, the residual stream and the norms among it, is FP32.
"""

from dataclasses import replace
from operator import add
from typing import Literal, NamedTuple

import numpy as np
import onnx

from trtgen.graph.builder import FLOAT32, Graph, Value
from trtgen.graph.inputs import Precision, Stored, stored_tensors
from trtgen.graph.matrix import matrices_of
from trtgen.graph.modules import Modules
from trtgen.graph.products import FEW_TOKENS, Matrices, Reductions, computed_once, products_for
from trtgen.models.spec import Spec

MAX_TOKENS = 2048  # in a step
HEADROOM = 16  # a model's largest values pass through the MLP's last product, scaled down by this
WIDE = 2048  # from this hidden size on, a batch's embedding pays for a kernel of its own

Kind = Literal["embedding", "qkv", "mlp", "select", "final_norm", "head"]


class Piece(NamedTuple):
    kind: Kind
    tokens: int | None  # None takes any number, in the plain forms that suit a CPU

    def __str__(self) -> str:
        return f"{self.kind}-{self.tokens}"


def body_pieces(tokens: int | None) -> tuple[Piece, Piece, Piece]:
    return Piece("embedding", tokens), Piece("qkv", tokens), Piece("mlp", tokens)


def head_pieces(rows: int | None) -> list[Piece]:
    """For one row the final norm stands alone, or TensorRT repeats it for each logit."""
    return [Piece("final_norm", 1), Piece("head", 1)] if rows == 1 else [Piece("head", rows)]


def ending(rows: int | None, layers: int, select: bool) -> list[tuple[Piece, int]]:
    """The pieces after the layers, each with the layer that it runs as.

    If all tokens are sampled after, there is nothing to `select`.
    """
    first = [(Piece("select", rows), layers)] if select else []
    return first + [(piece, layers + select) for piece in head_pieces(rows)]


def bound_to(name: str, layer: int, layers: int) -> str:
    """The weight or buffer for a piece's tensor. The embedding runs as layer -1."""
    prefix, _, rest = name.partition(".")
    match prefix:
        case "layer":
            return f"layers.{layer}.{rest}"
        case "next":  # what the last layer computes with this is not used
            return f"layers.{(layer + 1) % layers}.{rest}"
        case "residual" | "output":  # two buffers take turns
            return f"residual.{(layer + (prefix == 'output')) % 2}"
    return name


def buffers(spec: Spec, precision: Precision, rows: int) -> dict[str, Stored]:
    """What passes from piece to piece, for up to `rows` rows of logits."""
    dtype, width = precision.dtype, spec.embedding_width or spec.hidden
    return {
        "residual.0": Stored(FLOAT32, (MAX_TOKENS, spec.hidden)),
        "residual.1": Stored(FLOAT32, (MAX_TOKENS, spec.hidden)),
        "normed": Stored(dtype, (MAX_TOKENS, spec.hidden)),
        "qkv": Stored(dtype, (MAX_TOKENS, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)),
        "attended": Stored(dtype, (MAX_TOKENS, spec.heads * spec.head_dim)),
        "final": Stored(FLOAT32, (1, width)),
        "common": Stored(FLOAT32, (1, 1)),
        "logits": Stored(FLOAT32, (rows, spec.vocabulary)),
    }


def piece_graph(spec: Spec, precision: Precision, piece: Piece) -> onnx.ModelProto:
    writer = Writer(spec, precision, piece)
    getattr(writer, piece.kind)()
    return writer.graph.finish()


class Writer:
    """It has a method for each kind of piece."""

    def __init__(self, spec: Spec, precision: Precision, piece: Piece) -> None:
        self.spec, self.tokens, self.graph = spec, piece.tokens, Graph(str(piece))
        self.buffers = buffers(spec, precision, 1)
        self.count = piece.tokens or "tokens"
        # Many tokens are normed by the piece before, where that shares a kernel with the residual.
        self.norms_ahead = (piece.tokens or 1) > 1 and spec.block != "post_norm"

        stored = stored_tensors(replace(spec, layers=1), precision)
        tensors = {
            name.replace("layers.0", layer): tensor
            for name, tensor in stored.items()
            for layer in ("layer", "next")
        }
        for part in precision.parts:
            dtype, (padded, width) = tensors[f"embedding.{part}"]
            rows = spec.vocabulary if piece.tokens == 1 else padded
            tensors[f"head.{part}"] = Stored(dtype, (rows, width))
        self.weights = {name: self.graph.input(name, *tensor) for name, tensor in tensors.items()}
        self.matrices = matrices_of(self.weights, tensors, precision.dtype)
        products = products_for(piece.tokens)
        self.modules = Modules(spec, self.weights, self.matrices, precision.quantized, products)

    def embedding(self) -> None:
        spec = self.spec
        x = self.matrices["embedding"].take(self.graph.input("tokens", np.int32, [self.count]))
        if spec.tied:
            scales = self.weights.get("head.column_scales")
            x = (x * scales if scales else x) + self.weights["head.mean"]
        if spec.embedding_scale != 1:
            x *= spec.embedding_scale
        if spec.embedding_width:
            x = self.modules.linear(x, "project_in")
        if spec.rope is None:
            positions = self.graph.input("positions", np.int32, [self.count])
            x += self.weights["position_embedding.weight"].take(positions)
        # Fused into the norm, a token's lookups run one after another.
        few = self.norms_ahead and (self.tokens or 0) <= FEW_TOKENS
        self._pass_on(computed_once(x) if few and spec.hidden >= WIDE else x)

    def qkv(self) -> None:
        spec, modules = self.spec, self.modules
        if self.norms_ahead:
            qkv = modules.linear(self._read("normed"), "layer.qkv")
        else:
            qkv = modules.linear(self._read("residual"), "layer.qkv", self._before("attention"))
        if spec.qk_norm:
            keys, values = spec.heads, spec.heads + spec.kv_heads
            heads = qkv.reshape(-1, values + spec.kv_heads, spec.head_dim)
            q = modules.norm(heads.slice(1, 0, keys), "layer.query_norm")
            k = modules.norm(heads.slice(1, keys, values), "layer.key_norm")
            heads = q.concat(1, k, heads.slice(1, values, values + spec.kv_heads))
            qkv = heads.reshape(-1, self.buffers["qkv"].shape[1])
        self._write("qkv", qkv)

    def mlp(self) -> None:
        """From attention's result to the end of the layer."""
        modules, then, block = self.modules, self.modules.products.then, self.spec.block

        def join(x: Value, output: Value, branch: str) -> Value:
            if block == "sandwich":
                return x + modules.norm(output, f"layer.{branch}_output_norm")
            x = then(add, output, x)
            return modules.norm(x, f"layer.{branch}_norm") if block == "post_norm" else x

        x = self._read("residual")
        attended = join(x, modules.linear(self._read("attended"), "layer.out"), "attention")
        x, norm = x if block == "parallel" else attended, self._before("mlp")
        if self.spec.gated:
            gate, up = modules.gate_and_up(x, "layer", norm)
            x = then(lambda gate, up: self._activate(gate) * up, gate, up)
        else:
            x = then(self._activate, modules.linear(x, "layer.up", norm))
        x = modules.linear(x, "layer.down", headroom=1 if modules.one_token else HEADROOM)
        self._pass_on(join(attended, x, "mlp"))

    def select(self) -> None:
        """Fused into the final norm, this would take three times as long as both do apart."""
        x = self.graph.input("residual", *self.buffers["residual.0"])
        self._write("output", x.take(self.graph.input("rows", np.int32, [self.count])))

    def final_norm(self) -> None:
        for name, value in zip(("final", "common"), self._final(), strict=True):
            self._write(name, value)

    def head(self) -> None:
        head, cap = self.matrices["head"], self.spec.logit_cap
        if self.modules.one_token:
            products = Reductions(longest_whole=0)  # with so many rows, even short ones are cut
            column = products.column(self._read("final"), head) + self._read("common")
            self._write("logits", column.capped(cap).reshape(1, -1))
        else:
            x, common = self._final()
            logits = Matrices().linear(x, head).slice(1, 0, self.spec.vocabulary) + common
            self._write("logits", logits.capped(cap))

    def _final(self) -> tuple[Value, Value]:
        """The head's input, and what its mean row adds to each logit."""
        x = self._read("residual")
        if self.spec.final_norm:
            x = self.modules.norm(x, "final_norm")
        if self.spec.embedding_width:
            x = self.modules.linear(x, "project_out")
        mean = self.weights["head.mean"].cast(FLOAT32)
        if scales := self.weights.get("head.column_scales"):
            x, mean = x * scales, mean / scales
        return x, (x * mean).sum(1).expand(1)

    def _pass_on(self, x: Value) -> None:
        self._write("output", x)
        if self.norms_ahead:
            self._write("normed", self.modules.norm(x, "next.attention_norm"))

    def _read(self, name: str) -> Value:
        dtype, (_, width) = self.buffers[bound_to(name, 0, 1)]
        return self.graph.input(name, dtype, [self.count, width]).cast(FLOAT32)

    def _write(self, name: str, value: Value) -> None:
        dtype, (_, width) = self.buffers[bound_to(name, 0, 1)]
        self.graph.output(value.cast(dtype).op("Identity", name=name), [self.count, width])

    def _before(self, branch: str) -> str | None:
        return None if self.spec.block == "post_norm" else f"layer.{branch}_norm"

    def _activate(self, x: Value) -> Value:
        match self.spec.activation:
            case "gelu":
                return x.op("Gelu")
            case "gelu_tanh":
                return x.op("Gelu", approximate="tanh")
            case "relu":
                return x.op("Relu")
            case "silu":
                return x * x.op("Sigmoid")
