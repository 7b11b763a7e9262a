"""Lowering each kind of subgraph to ONNX: the decoder's forward pass, apart from attention.

Weights of the layer that a subgraph runs as have the prefix "layer." in place of "layers.N.".
The executors bind that prefix, and two others, to the weights of a layer:

    next.    a vector of the following layer
    again.   the same vector as "layer.", through a second graph input
"""

from dataclasses import replace
from operator import add

from trtgen.graph.adapter_pool import adapted_matrices
from trtgen.graph.attention import apply_output_gate, delta_gates, normalize_qkv
from trtgen.graph.builder import FLOAT32, Graph, Value
from trtgen.graph.calls import Lowered, cut_at_calls
from trtgen.graph.inputs import Precision, can_merge_gate_up, matrix_shapes, stored_tensors
from trtgen.graph.lora import LoraModules
from trtgen.graph.low_power import LowPowerModules
from trtgen.graph.matmuls import SMALL_BATCH, Gemm, Gemv, fusion_barrier
from trtgen.graph.matrix import Matrix
from trtgen.graph.mlp import mlp, per_layer_input
from trtgen.graph.modules import SPLIT_GEMV, Modules
from trtgen.graph.packing import INT8
from trtgen.graph.subgraphs import MAX_TOKENS, Subgraph, activation_rows
from trtgen.models.config import ModelConfig

# From this hidden size on, a small batch's embedding lookup is faster in a kernel of its own.
SEPARATE_LOOKUP_WIDTH = 2048


def lower_subgraph(config: ModelConfig, precision: Precision, subgraph: Subgraph) -> Lowered:
    """Return the ONNX models and kernel calls that compute one subgraph of a model."""
    lowering = Lowering(config, precision, subgraph)
    getattr(lowering, subgraph.kind)()
    return cut_at_calls(lowering.graph, lowering.modules.calls)


class Lowering:
    """Writes one subgraph. Each kind of subgraph has a public method of the same name."""

    def __init__(self, config: ModelConfig, precision: Precision, subgraph: Subgraph) -> None:
        self.config = config.layer(subgraph.layer)
        self.num_tokens = subgraph.tokens
        self.graph = Graph(str(subgraph._replace(layer=0)))
        self.buffers = activation_rows(self.config, precision)
        self._inputs: dict[str, Value] = {}

        uses_gemv = _uses_gemv(precision, subgraph)
        # With GEMMs on a GPU, the subgraph before `qkv` applies the attention norm, because the
        # norm then shares a kernel with the residual addition.
        self.norms_for_next_layer = (
            not uses_gemv
            and subgraph.tokens is not None
            and self._norm_before("attention") is not None
        )
        matrices = _matrix_inputs(self.graph, config, precision, subgraph)
        vectors = _vector_inputs(self.graph, config, precision, subgraph.layer)
        self.modules = Modules(
            config=self.config,
            dtype=precision.dtype,
            vectors=vectors,
            matrices=matrices,
            matmul=Gemv() if uses_gemv else Gemm(subgraph.tokens),
            tokens=subgraph.tokens or "tokens",
        )
        if subgraph.low_power:
            self.modules = LowPowerModules(**vars(self.modules))
        if subgraph.has_adapters:
            adapted = {
                f"layer.{name}": each for name, each in adapted_matrices(self.config).items()
            }
            self.modules = LoraModules(**vars(self.modules), adapted=adapted)

    def embedding(self) -> None:
        """Turn token ids into the first residual stream."""
        config = self.config
        modules = self.modules
        x = modules.embed(self._read("tokens"))
        if config.embedding_scale != 1:
            x *= config.embedding_scale
        if config.embedding_width:
            x = modules.linear(x, "project_in")
        if config.rope is None:
            x += modules.matrices["position_embedding"].lookup(self._read("positions"))
        if config.layer_input:
            self._write("embedded", x)
        is_small_batch = self.num_tokens is not None and self.num_tokens <= SMALL_BATCH
        if self.norms_for_next_layer and is_small_batch and config.hidden >= SEPARATE_LOOKUP_WIDTH:
            x = fusion_barrier(x)  # Fused into the norm, a token's loads run one after another.
        self._write_residual(x)

    def qkv(self) -> None:
        """Compute a layer's queries, keys and values, and a recurrent layer's gates."""
        config = self.config
        modules = self.modules
        if self.norms_for_next_layer:
            x = self._read("normed")
            norm = None
        else:
            x = self._read("residual")
            norm = self._norm_before("attention")
        qkv = modules.linear(x, "layer.qkv", norm)
        if config.recurrent:
            # If both GEMVs shared one normed input, one would store it again for each output.
            gates_norm = "again.attention_norm" if norm else None
            gates = modules.linear(x, "layer.delta_gates", gates_norm)
            self._write("gates", delta_gates(modules, gates))
        elif config.qk_norm or config.value_norm or config.keys_as_values or config.query_growth:
            qkv = normalize_qkv(modules, qkv, self._read("positions"))
        self._write("qkv", qkv)

    def mlp(self) -> None:
        """Compute the rest of a layer: attention's output projection, the MLP and the residuals."""
        config = self.config
        modules = self.modules
        residual = self._read("residual")
        attended = self._read("attended")
        if "gate" in config.qkv_parts:
            attended = apply_output_gate(modules, attended, self._read("qkv"))
        x = self._add_residual(residual, modules.linear(attended, "layer.out"), "attention")

        if config.block == "parallel":
            mlp_input = residual
        elif config.block == "output_norm":
            mlp_input = modules.materialize(x)
        else:
            mlp_input = x
        x = self._add_residual(x, mlp(modules, mlp_input, self._norm_before("mlp")), "mlp")

        if config.layer_input:
            stored = modules.materialize(x)
            x += per_layer_input(modules, stored, self._read("tokens"), self._read("embedded"))
        if config.layer_scale:
            # Without the barrier, one thread block would apply both the last norm and the scale.
            x = modules.materialize(x * modules.vectors["layer.scale.weight"])
        self._write_residual(x)

    def select(self) -> None:
        """Gather the hidden states of the tokens that need logits.

        Fused into the final norm, the gather would take three times as long as both do apart.
        """
        x = self.graph.input("residual", FLOAT32, [MAX_TOKENS, self.config.hidden])
        self._write("output", x.take(self._read("rows")))

    def final_norm(self) -> None:
        """Compute the LM head's input for one token. With several tokens, `head` does this."""
        x, logit_offset = self._lm_head_input()
        self._write("final", x)
        self._write("common", logit_offset)

    def head(self) -> None:
        self._write("logits", self._logits())

    def _logits(self) -> Value:
        cap = self.config.logit_cap
        if self.modules.uses_gemv:
            # With as many outputs as a vocabulary has, splitting pays even for short rows.
            column = SPLIT_GEMV.column(self._read("final"), self.modules.matrices["head"])
            return (column + self._read("common")).soft_cap(cap).reshape(1, -1)
        x, logit_offset = self._lm_head_input()
        without_split_k = replace(self.modules, matmul=Gemm())
        padded = without_split_k.linear(x, "head")
        return (padded.slice(1, 0, self.config.vocabulary) + logit_offset).soft_cap(cap)

    def _lm_head_input(self) -> tuple[Value, Value]:
        """Return the LM head's input, and the offset that its mean row adds to all logits."""
        modules = self.modules
        x = self._read("residual")
        if self.config.final_norm:
            x = modules.norm(x, "final_norm")
        if self.config.embedding_width:
            x = modules.linear(x, "project_out")
        mean_row = modules.vectors["head.mean"].cast(FLOAT32)
        if column_scales := modules.vectors.get("head.column_scales"):
            x *= column_scales
            mean_row /= column_scales
        return x, (x * mean_row).sum(1).expand(1)

    def _add_residual(self, residual: Value, output: Value, branch: str) -> Value:
        """Add the output of the branch "attention" or "mlp", with any norm that follows it."""
        if self.config.block in ("sandwich", "output_norm"):
            return residual + self.modules.norm(output, f"layer.{branch}_output_norm")
        x = self.modules.matmul.epilogue(add, output, residual)
        if self.config.block == "post_norm":
            return self.modules.norm(x, f"layer.{branch}_norm")
        return x

    def _norm_before(self, branch: str) -> str | None:
        """Name the norm before the branch "attention" or "mlp", if the model has one there."""
        return None if self.config.block in ("post_norm", "output_norm") else f"layer.{branch}_norm"

    def _write_residual(self, x: Value) -> None:
        self._write("output", x)
        if self.norms_for_next_layer:
            self._write("normed", self.modules.norm(x, "next.attention_norm"))

    def _read(self, buffer: str) -> Value:
        """Make a buffer an input of the graph. Activations are cast to FP32, and ids stay int32."""
        if buffer not in self._inputs:
            dtype, row_shape = self.buffers[buffer]
            value = self.graph.input(buffer, dtype, [self.modules.tokens, *row_shape])
            self._inputs[buffer] = value.cast(FLOAT32) if row_shape else value
        return self._inputs[buffer]

    def _write(self, buffer: str, value: Value) -> None:
        dtype, row_shape = self.buffers[buffer]
        output = value.cast(dtype).op("Identity", name=buffer)
        self.graph.output(output, [self.modules.tokens, *row_shape])


def _uses_gemv(precision: Precision, subgraph: Subgraph) -> bool:
    """Tell whether a subgraph gets the lowering for one token.

    Our quantized matmul kernel cannot fuse the norm before it. So if that kernel computes `qkv`,
    one token's layers are lowered as a batch's are, with the norm in the subgraph before.
    """
    if subgraph.tokens != 1:
        return False
    qkv_needs_kernel = any(
        module.endswith(".qkv") and packing != INT8
        for module, packing in precision.packings.items()
    )
    return not (qkv_needs_kernel and subgraph.kind in ("embedding", "qkv", "mlp"))


def _matrix_inputs(
    graph: Graph, config: ModelConfig, precision: Precision, subgraph: Subgraph
) -> dict[str, Matrix]:
    """Declare every matrix that the subgraph may read. Those it does not read are dropped later."""
    layer = f"layers.{subgraph.layer}"
    shapes = matrix_shapes(config)
    matrices = {}

    def declare(name: str, stored_as: str, shape: tuple[int, ...]) -> None:
        layouts = precision.matrix_tensors(stored_as, *shape)
        tensors = {part: graph.input(f"{name}.{part}", *layouts[part]) for part in layouts}
        matrices[name] = Matrix(tensors, shape, precision.packings.get(stored_as))

    for module, shape in shapes.items():
        name = module.replace(f"{layer}.", "layer.")
        if not name.startswith(("layers", "head")):
            declare(name, module, shape)
    padded_vocab_size, width = shapes["embedding" if config.tied else "head"]
    num_logits = config.vocabulary if subgraph.tokens == 1 else padded_vocab_size
    declare("head", "head", (num_logits, width))
    gate_shape = shapes.get(f"{layer}.gate")
    if gate_shape and can_merge_gate_up(layer, gate_shape, precision):
        declare("layer.gate_up", f"{layer}.gate", (2 * gate_shape[0], gate_shape[1]))
    return matrices


def _vector_inputs(
    graph: Graph, config: ModelConfig, precision: Precision, layer: int
) -> dict[str, Value]:
    """Declare every norm weight, bias and other vector that a subgraph of this layer may read."""
    vectors = {}
    for stored_name, tensor in stored_tensors(config, precision).items():
        if len(tensor.shape) != 1 or stored_name.endswith("order"):
            continue
        for prefix in ("layer.", "again.", "next."):
            name = stored_name.replace(f"layers.{layer}.", prefix)
            if name not in vectors and not name.startswith("layers"):
                vectors[name] = graph.input(name, *tensor)
    return vectors
