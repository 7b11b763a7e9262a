"""What the drafters with a draft head share: the head's model, and the filling of its KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtgen.graph.calls import Lowered
from trtgen.graph.draft_heads import TargetModel, draft_head_rows, lower_draft_subgraph, state_names
from trtgen.graph.packing import Stored
from trtgen.graph.subgraphs import MAX_TOKENS, Subgraph
from trtgen.kernels.attention.planner import PagedAttention
from trtgen.kernels.attention.reference import store_kv
from trtgen.kernels.compile import Launch, Target
from trtgen.kernels.span import MAX_DRAFTS, Span
from trtgen.models.draft_heads.config import DraftHeadConfig
from trtgen.step.drafters.drafter import Drafter
from trtgen.step.layer_cache import FullAttentionCache, Lookup
from trtgen.step.model import Arrays, Model, ModelWeights
from trtgen.step.ops import KernelOp, Op, RunSubgraph
from trtgen.step.shape import PassShape


class HeadModel(Model):
    config: DraftHeadConfig

    def __init__(self, weights: ModelWeights, target: Model) -> None:
        super().__init__(weights, target)
        self._target_model = TargetModel(target.config, target.precision)
        kept_outputs = map(target.keep_output, self.config.target_layers)
        self._states = dict(zip(state_names(self.config), kept_outputs, strict=True))

    def lower(self, subgraph: Subgraph) -> Lowered:
        return lower_draft_subgraph(self.config, self.precision, self._target_model, subgraph)

    def rows(self, layer: int) -> dict[str, Stored]:
        return super().rows(layer) | draft_head_rows(self.config, self.precision)

    def resolve(self, name: str, layer: int, proposal: bool = False) -> str:
        return super().resolve(self._states.get(name, name), layer, proposal)

    def constants(self, max_context: int) -> Arrays:
        """Add what DFlash 2 needs: each token's index in its block, for every number of drafts."""
        tables = dict(super().constants(max_context))
        if self.config.convolution:
            rows = np.arange(MAX_TOKENS, dtype=np.int32)
            for num_drafts in range(1, MAX_DRAFTS + 1):
                tables[f"block_offsets.{num_drafts}"] = rows % (1 + num_drafts)
        return tables


@dataclass(frozen=True, kw_only=True)
class StoreContext(KernelOp):
    """Apply RoPE to one layer's keys in "context_kv", and store them with their values."""

    def launches(self, gpu: Target) -> list[Launch]:
        config = self.model.config
        planner = self.model.planner(self.layer, gpu)
        assert isinstance(planner, PagedAttention)
        layer_width = 2 * config.kv_heads * config.head_dim
        return planner.store_launches(
            self.model.caches[self.layer].layer,
            self.shape.num_tokens,
            self.shape.max_spans,
            self.shape.mode,
            span_tokens=self.shape.span_tokens,
            row_stride=config.layers * layer_width,
            key_offset=self.layer * layer_width,
        )

    def run_reference(self, find: Lookup, spans: Sequence[Span]) -> None:
        config = self.model.config
        cache = self.model.caches[self.layer]
        assert isinstance(cache, FullAttentionCache)
        heads = find("context_kv").reshape(-1, config.layers, 2 * config.kv_heads, config.head_dim)
        kv = heads[:, self.layer].astype(np.float32)
        store_kv(cache.layer, spans, kv, cache.cos_sin(find), cache.keys_and_values(find))


class HeadDrafter(Drafter):
    """The base class of the drafters that run a draft head.

    A head's cache entry for a position comes from the target's hidden states there. So the tokens
    of the target's pass need neither the head's attention nor its MLP.
    """

    model: HeadModel

    def __init__(self, target: Model, weights: ModelWeights) -> None:
        self.model = HeadModel(weights, target)
        self.vocabulary = target.config.vocabulary

    def update(self, shape: PassShape) -> list[Op]:
        ops: list[Op] = [replace(self.dense("context", shape.num_tokens), proposal=False)]
        for layer in range(self.model.config.layers):
            bindings = (("qkv", "context_kv"),)
            ops.append(StoreContext(model=self.model, layer=layer, shape=shape, bindings=bindings))
        return ops

    def dense(self, kind: str, num_tokens: int, layer: int = 0) -> RunSubgraph:
        """Make the op for one of the head's own subgraphs, in a pass that proposes drafts."""
        return RunSubgraph(
            model=self.model,
            layer=layer,
            proposal=True,
            subgraph=self.model.subgraph(kind, num_tokens),
            num_tokens=num_tokens,
        )
