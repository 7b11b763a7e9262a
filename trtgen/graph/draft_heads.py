"""Lowering the subgraphs of draft heads. Their layers reuse the decoder's subgraphs where they can.

Every head has `context`, which turns the target's hidden states into the head's keys and values.
A name that starts with "target." is one of the target's weights.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtgen.graph.attention import normalize_qkv
from trtgen.graph.builder import FLOAT32, INT32, Value
from trtgen.graph.calls import Lowered, cut_at_calls
from trtgen.graph.dflash2 import convolve, scatter_scores, score_candidates, top_candidates
from trtgen.graph.inputs import Precision, matrix_shapes, stored_tensors
from trtgen.graph.matrix import Matrix
from trtgen.graph.mlp import mlp
from trtgen.graph.modules import Modules
from trtgen.graph.packing import Stored
from trtgen.graph.subgraphs import Subgraph
from trtgen.graph.writer import Lowering
from trtgen.models.config import ModelConfig
from trtgen.models.draft_heads.config import DraftHeadConfig

# The logit of a token that the head cannot choose. It is finite, as the sampler refuses others.
NEVER = -30000.0


class TargetModel(NamedTuple):
    config: ModelConfig
    precision: Precision


def state_names(config: DraftHeadConfig) -> list[str]:
    """Name the inputs for the outputs of the target's layers."""
    return [f"state.{index}" for index in range(len(config.target_layers))]


def draft_head_rows(config: DraftHeadConfig, precision: Precision) -> dict[str, Stored]:
    """Return one token's row of each buffer that a head has besides, or instead of, a decoder's."""
    rows = dict.fromkeys(state_names(config), Stored(FLOAT32, (config.target_hidden,)))
    rows["context_kv"] = Stored(precision.dtype, (config.context_kv_width,))
    rows["logits"] = Stored(FLOAT32, (config.target_vocabulary,))
    if config.method != "dflash":
        rows["hidden"] = Stored(FLOAT32, (config.hidden,))
    if convolution := config.convolution:
        width = 2 * convolution.num_taps * config.hidden // convolution.group_size
        rows["conv_kernels"] = Stored(precision.dtype, (width,))
    if config.selector:
        rows["candidates"] = Stored(INT32, (config.selector.top_k,))
        rows["candidate_scores"] = Stored(FLOAT32, (config.selector.top_k,))
    return rows


def lower_draft_subgraph(
    config: DraftHeadConfig, precision: Precision, target: TargetModel, subgraph: Subgraph
) -> Lowered:
    kind: type[HeadLowering] = EagleLowering
    if config.method == "dflash":
        kind = DFlash2Lowering if config.convolution else DFlashLowering
    lowering = kind(config, precision, target, subgraph)
    getattr(lowering, subgraph.kind)()
    return cut_at_calls(lowering.graph, lowering.modules.calls)


class HeadLowering(Lowering):
    """The subgraphs that all kinds of draft head share."""

    config: DraftHeadConfig

    def __init__(
        self, config: DraftHeadConfig, precision: Precision, target: TargetModel, subgraph: Subgraph
    ) -> None:
        super().__init__(config, precision, subgraph)
        self.buffers |= draft_head_rows(config, precision)
        self._target = self._target_modules(target)

    def _logits(self) -> Value:
        """Spread the logits of a smaller vocabulary over the target's."""
        logits = super()._logits()
        target_ids = self.config.target_ids
        if not target_ids:
            return logits
        columns = np.full(self.config.target_vocabulary, -1)
        columns[target_ids] = range(len(target_ids))
        spread = logits.op("Gather", self.graph.constant(columns.clip(0), INT32), axis=1)
        return spread.where(columns >= 0, self.graph.constant(NEVER, FLOAT32))

    def _embedded(self) -> Value:
        modules = self.modules if self.config.own_embedding else self._target
        x = modules.embed(self._read("tokens"))
        return x if self.config.embedding_scale == 1 else x * self.config.embedding_scale

    def _states(self) -> Value:
        """Read the outputs of the target's layers, side by side."""
        config = self.config
        states = []
        for name, layer in zip(state_names(config), config.target_layers, strict=True):
            state = self._read(name)
            if config.reads_final_norm and layer == self._target.config.layers - 1:
                state = self._target.norm(state, "final_norm")
            if config.states_norm == "each":
                state = self.modules.norm(state, "states_norm", gain="none")
            states.append(state)
        joined = states[0].concat(1, *states[1:])
        if config.states_norm == "each":
            return joined * self.modules.vectors["states_norm.weight"]
        return self.modules.norm(joined, "states_norm") if config.states_norm else joined

    def _write_context(self, x: Value) -> None:
        """Compute the keys and values of all layers. The kernel that stores them applies RoPE."""
        config = self.config
        modules = self.modules
        kv = modules.linear(modules.materialize(x), "context_kv")
        if config.qk_norm:
            # As in `normalize_qkv`, all heads are normed, and a mask picks the keys.
            heads = kv.reshape(-1, config.layers, 2 * config.kv_heads, config.head_dim)
            gains = modules.vectors["context_key_norm.weight"].reshape(-1, 1, config.head_dim)
            normed = replace(modules, vectors={"keys.weight": gains}).norm(heads, "keys")
            is_key = np.arange(2 * config.kv_heads)[:, None] < config.kv_heads
            kv = normed.where(is_key, heads).reshape(-1, config.context_kv_width)
        self._write("context_kv", kv)

    def _write_qkv(self, x: Value, norm: str | None = None) -> None:
        qkv = self.modules.linear(x, "layer.qkv", norm)
        if self.config.qk_norm:
            qkv = normalize_qkv(self.modules, qkv, self._read("positions"))
        self._write("qkv", qkv)

    def _target_modules(self, target: TargetModel) -> Modules:
        """Declare the target's embedding and final norm, in the precision that it has them in."""
        config, precision = target
        shape = matrix_shapes(config)["embedding"]
        tensors = {
            part: self.graph.input(f"target.embedding.{part}", *layout)
            for part, layout in precision.matrix_tensors("embedding", *shape).items()
        }
        vectors = {
            name: self.graph.input(f"target.{name}", *layout)
            for name, layout in stored_tensors(config, precision).items()
            if name.startswith(("head.", "final_norm.")) and len(layout.shape) == 1
        }
        embedding = Matrix(tensors, shape, precision.packings.get("embedding"))
        return replace(
            self.modules, config=config, vectors=vectors, matrices={"embedding": embedding}
        )


class DFlashLowering(HeadLowering):
    def context(self) -> None:
        modules = self.modules
        x = modules.linear(modules.materialize(self._states()), "fc")
        self._write_context(modules.norm(x, "hidden_norm"))

    def embedding(self) -> None:
        self._write_residual(self._embedded())


class DFlash2Lowering(DFlashLowering):
    """Lowers the subgraphs of a DFlash 2 head.

    A convolution over the block wraps attention and the MLP, and a selector picks the tokens.
    """

    def qkv(self) -> None:
        if self.norms_for_next_layer:
            x = self._read("normed")
        else:
            x = self.modules.norm(self._read("residual"), "layer.attention_norm")
        kernels = self.modules.linear(x, "layer.attention_conv_projection")
        self._write("conv_kernels", kernels)
        self._write_qkv(self._convolve(x, "attention", kernels, after=False))

    def mlp(self) -> None:
        modules = self.modules
        output = modules.linear(self._read("attended"), "layer.out")
        output = self._convolve(output, "attention", self._read("conv_kernels"), after=True)
        residual = self._read("residual") + output

        x = modules.norm(residual, "layer.mlp_norm")
        kernels = modules.linear(x, "layer.mlp_conv_projection")
        output = mlp(modules, self._convolve(x, "mlp", kernels, after=False), norm=None)
        self._write_residual(residual + self._convolve(output, "mlp", kernels, after=True))

    def selector(self) -> None:
        """Find each position's best tokens, and score them after the token chosen before them."""
        assert self.config.selector
        modules = self.modules
        vocabulary = self.config.vocabulary
        top_k = self.config.selector.top_k
        logits, candidates = top_candidates(self._read("logits"), vocabulary, top_k)
        # A block's first position has only its known token as a candidate.
        is_first = self._block_offsets().op("Equal", self.graph.constant(0, INT32), dtype=np.bool_)
        candidates = is_first.op("Where", self._read("tokens").expand(1), candidates, dtype=INT32)
        hidden = modules.linear(self._read("residual"), "selector_projection", "final_norm")
        self._write("candidates", candidates)
        self._write(
            "candidate_scores", score_candidates(modules, hidden, candidates, logits, top_k)
        )

    def selected_logits(self) -> None:
        """Replace the logits by the selector's scores."""
        assert self.config.selector
        shape = [self.modules.tokens, self.config.selector.top_k]
        candidates = self.graph.input("candidates", INT32, shape)
        scores = self._read("candidate_scores")
        self._write("logits", scatter_scores(scores, candidates, self.config.vocabulary, NEVER))

    def _convolve(self, x: Value, branch: str, kernels: Value, after: bool) -> Value:
        """Apply the convolution that comes before the branch "attention" or "mlp", or after it."""
        assert self.config.convolution
        num_taps = self.config.convolution.num_taps
        group_size = self.config.convolution.group_size
        num_groups = self.config.hidden // group_size
        taps = (num_taps, 2 * num_taps) if after else (0, num_taps)
        learned = self.modules.vectors[f"layer.{branch}_conv.weight"].cast(FLOAT32)
        learned = learned.reshape(1, 2 * num_taps, num_groups, group_size).slice(1, *taps)
        computed = kernels.reshape(-1, 2 * num_taps, num_groups, 1).slice(1, *taps)
        row_shape = num_groups, group_size
        return convolve(x, learned, computed, self._block_offsets(), num_taps, row_shape)

    def _block_offsets(self) -> Value:
        """Read each token's index in its block, as a column."""
        if "block_offsets" not in self._inputs:
            shape = [self.modules.tokens, 1]
            self._inputs["block_offsets"] = self.graph.input("block_offsets", INT32, shape)
        return self._inputs["block_offsets"]


class EagleLowering(HeadLowering):
    """EAGLE-3 and MTP, whose one layer reads a hidden state and the token that follows it."""

    def __init__(
        self, config: DraftHeadConfig, precision: Precision, target: TargetModel, subgraph: Subgraph
    ) -> None:
        super().__init__(config, precision, target, subgraph)
        self.norms_for_next_layer = False

    def context(self) -> None:
        """Also keep each token's hidden state, as drafting starts from one of them."""
        modules = self.modules
        hidden = modules.materialize(self._states())
        if self.config.method == "eagle3":
            hidden = modules.linear(hidden, "fc")
        self._write("hidden", hidden)
        _, x = self._layer_input(hidden)
        self._write_context(x)

    def qkv(self) -> None:
        """Start a pass. Its hidden state is in the buffer to which the layer writes its output."""
        self._start_pass(self._read("output"))

    def normed_qkv(self) -> None:
        """Start a later pass of a head whose output passes the final norm before it is fed back."""
        self._start_pass(self.modules.norm(self._read("output"), "final_norm"))

    def _start_pass(self, hidden: Value) -> None:
        residual, x = self._layer_input(hidden)
        self._write("residual", residual)
        self._write_qkv(self.modules.materialize(x))

    def _layer_input(self, hidden: Value) -> tuple[Value, Value]:
        """Return the start of the residual stream, and the input of the QKV projection."""
        modules = self.modules
        normed = modules.norm(hidden, "hidden_norm")
        if self.config.method == "mtp":
            both = modules.norm(self._embedded(), "embedding_norm").concat(1, normed)
            residual = modules.linear(modules.materialize(both), "fc")
            return residual, modules.norm(residual, "layer.attention_norm")
        both = modules.norm(self._embedded(), "layer.attention_norm").concat(1, normed)
        return normed if self.config.norm_before_residual else hidden, both
