"""The arithmetic of each piece."""

from dataclasses import replace
from functools import cache
from operator import add

from trtgen.graph.builder import FLOAT32, Graph, Value
from trtgen.graph.calls import Parts, cut
from trtgen.graph.inputs import Precision, joins_gate_and_up, matrix_sizes, stored_tensors
from trtgen.graph.matmuls import FEW_TOKENS, Matrices, Reductions, computed_once
from trtgen.graph.matrix import Matrix
from trtgen.graph.mixing import delta_gates, gated_result, prepared_heads
from trtgen.graph.mlp import layer_input, mlp
from trtgen.graph.modules import Modules
from trtgen.graph.packing import INT8
from trtgen.graph.subgraphs import MAX_TOKENS, Subgraph, activation_rows
from trtgen.models.config import ModelConfig

WIDE = 2048  # from this hidden size on, a batch's embedding pays for a kernel of its own


def lower_subgraph(config: ModelConfig, precision: Precision, piece: Subgraph) -> Parts:
    writer = Writer(config, precision, piece)
    getattr(writer, piece.kind)()
    return cut(writer.graph, writer.modules.calls)


class Writer:
    """It has a method for each kind of piece."""

    def __init__(self, config: ModelConfig, precision: Precision, piece: Subgraph) -> None:
        self.config, self.tokens = config.layer(piece.layer), piece.tokens
        self.graph = Graph(str(piece._replace(layer=0)))
        self.buffers, self.count = activation_rows(self.config, precision), piece.tokens or "tokens"
        self._read = cache(self._input)
        # Between our kernels' products, one token is written as several are.
        packed = any(n.endswith(".qkv") and p != INT8 for n, p in precision.packings.items())
        several = piece.tokens != 1 or (packed and piece.kind in ("embedding", "qkv", "mlp"))
        # Those are normed by the piece before, where that shares a kernel with the residual.
        self.norms_ahead = several and bool(piece.tokens) and bool(self._before("attention"))

        self.weights, self.matrices = self._weights(config, precision, piece)
        products = Matrices(piece.tokens) if several else Reductions()
        self.modules = Modules(
            self.config, precision.dtype, self.weights, self.matrices, products, self.count
        )

    def embedding(self) -> None:
        config = self.config
        x = self.matrices["embedding"].take(self._read("tokens"))
        if config.tied:
            scales = self.weights.get("head.column_scales")
            x = (x * scales if scales else x) + self.weights["head.mean"]
        if config.embedding_scale != 1:
            x *= config.embedding_scale
        if config.embedding_width:
            x = self.modules.linear(x, "project_in")
        if config.rope is None:
            x += self.matrices["position_embedding"].take(self._read("positions"))
        if config.layer_input:
            self._write("embedded", x)
        # Fused into the norm, a token's lookups run one after another.
        few = self.norms_ahead and (self.tokens or 0) <= FEW_TOKENS
        self._pass_on(computed_once(x) if few and config.hidden >= WIDE else x)

    def qkv(self) -> None:
        config, modules = self.config, self.modules
        x = self._read("normed" if self.norms_ahead else "residual")
        norm = None if self.norms_ahead else self._before("attention")
        qkv = modules.linear(x, "layer.qkv", norm)
        if config.recurrent:  # given one input for both norms, a product would store its result
            gates = modules.linear(x, "layer.delta_gates", norm and "again.attention_norm")
            self._write("gates", delta_gates(modules, gates))
        elif config.qk_norm or config.value_norm or config.keys_as_values or config.query_growth:
            qkv = prepared_heads(modules, qkv, self._read("positions"))
        self._write("qkv", qkv)

    def mlp(self) -> None:
        """From attention's result to the end of the layer."""
        config, modules, block = self.config, self.modules, self.config.block

        def join(x: Value, output: Value, branch: str) -> Value:
            if block in ("sandwich", "output_norm"):
                return x + modules.norm(output, f"layer.{branch}_output_norm")
            x = modules.products.then(add, output, x)
            return modules.norm(x, f"layer.{branch}_norm") if block == "post_norm" else x

        x, mixed = self._read("residual"), self._read("attended")
        if "gate" in config.qkv_parts:
            mixed = gated_result(modules, mixed, self._read("qkv"))
        attended = join(x, modules.linear(mixed, "layer.out"), "attention")
        if block != "parallel":
            x = modules.once(attended) if block == "output_norm" else attended
        x = join(attended, mlp(modules, x, self._before("mlp")), "mlp")
        if config.layer_input:
            x += layer_input(modules, modules.once(x), self._read("tokens"), self._read("embedded"))
        self._pass_on(x * self.weights["layer.scale.weight"] if config.layer_scale else x)

    def select(self) -> None:
        """Fused into the final norm, this would take three times as long as both do apart."""
        x = self.graph.input("residual", FLOAT32, [MAX_TOKENS, self.config.hidden])
        self._write("output", x.take(self._read("rows")))

    def final_norm(self) -> None:
        for name, value in zip(("final", "common"), self._final(), strict=True):
            self._write(name, value)

    def head(self) -> None:
        head, cap = self.matrices["head"], self.config.logit_cap
        if self.modules.one_token:
            products = Reductions(longest_whole=0)  # with so many rows, even short ones are cut
            column = products.column(self._read("final"), head) + self._read("common")
            self._write("logits", column.capped(cap).reshape(1, -1))
        else:
            x, common = self._final()
            logits = replace(self.modules, products=Matrices()).linear(x, "head")
            self._write("logits", (logits.slice(1, 0, self.config.vocabulary) + common).capped(cap))

    def _final(self) -> tuple[Value, Value]:
        """The head's input, and what its mean row adds to each logit."""
        x = self._read("residual")
        if self.config.final_norm:
            x = self.modules.norm(x, "final_norm")
        if self.config.embedding_width:
            x = self.modules.linear(x, "project_out")
        mean = self.weights["head.mean"].cast(FLOAT32)
        if scales := self.weights.get("head.column_scales"):
            x, mean = x * scales, mean / scales
        return x, (x * mean).sum(1).expand(1)

    def _pass_on(self, x: Value) -> None:
        self._write("output", x)
        if self.norms_ahead:
            self._write("normed", self.modules.norm(x, "next.attention_norm"))

    def _input(self, name: str) -> Value:
        dtype, row = self.buffers[name]
        value = self.graph.input(name, dtype, [self.count, *row])
        return value.cast(FLOAT32) if row else value

    def _write(self, name: str, value: Value) -> None:
        dtype, row = self.buffers[name]
        self.graph.output(value.cast(dtype).op("Identity", name=name), [self.count, *row])

    def _before(self, branch: str) -> str | None:
        return None if self.config.block in ("post_norm", "output_norm") else f"layer.{branch}_norm"

    def _weights(
        self, config: ModelConfig, precision: Precision, piece: Subgraph
    ) -> tuple[dict[str, Value], dict[str, Matrix]]:
        """The vectors and the matrices, with "layer" in place of the layer's number."""
        own, sizes, weights, matrices = f"layers.{piece.layer}", matrix_sizes(config), {}, {}

        def add(module: str, packed_as: str, size: tuple[int, ...]) -> None:
            parts = precision.parts(packed_as, *size).items()
            values = {part: self.graph.input(f"{module}.{part}", *t) for part, t in parts}
            matrices[module] = Matrix(values, size, precision.packings.get(packed_as))

        for module, size in sizes.items():
            if not (name := module.replace(f"{own}.", "layer.")).startswith(("layers", "head")):
                add(name, module, size)
        padded, width = sizes["embedding"]
        add("head", "head", (config.vocabulary if piece.tokens == 1 else padded, width))
        if (gate := sizes.get(f"{own}.gate")) and joins_gate_and_up(own, gate, precision):
            add("layer.gate_up", f"{own}.gate", (2 * gate[0], gate[1]))
        for stored, tensor in stored_tensors(config, precision).items():
            prefixes = "layer.", "again.", "next."
            names = dict.fromkeys(stored.replace(f"{own}.", prefix) for prefix in prefixes)
            for name in names if len(tensor.shape) == 1 else ():
                if not (name.startswith("layers") or name.endswith("order")):
                    weights[name] = self.graph.input(name, *tensor)
        return weights, matrices
