"""Drafts from a DFlash head: one pass over `[last token, mask, ...]` gives all of a sequence's."""

from dataclasses import replace

from trtgen.kernels.span import MAX_DRAFTS
from trtgen.step.drafters.head import HeadDrafter
from trtgen.step.forward import decoder_layer, embed, lm_head
from trtgen.step.model import Model, ModelWeights
from trtgen.step.ops import Op, PrepareProposal, RunSubgraph, SampleDrafts
from trtgen.step.shape import PassShape, ProposalShape

SHORTER_BLOCKS = (3, 7)  # These numbers of drafts suit large batches, and fill the buckets.


class DFlashDrafter(HeadDrafter):
    def __init__(self, target: Model, weights: ModelWeights) -> None:
        super().__init__(target, weights)
        self.max_drafts = min(self.model.config.max_drafts or MAX_DRAFTS, MAX_DRAFTS)
        self.choices = (*(n for n in SHORTER_BLOCKS if n < self.max_drafts), self.max_drafts)

    def proposal_pass(self, shape: ProposalShape) -> PassShape:
        return PassShape.of_blocks(shape.num_block_tokens, shape.num_drafts, proposal=True)

    def num_passes(self, num_drafts: int) -> int:
        return 1

    def propose(self, shape: ProposalShape) -> list[Op]:
        config = self.model.config
        blocks = self.proposal_pass(shape)
        block_size = 1 + shape.num_drafts
        ops = embed(self.model, blocks)
        for layer in range(config.layers):
            ops += decoder_layer(self.model, layer, blocks, causal=layer in config.causal_layers)
        ops += lm_head(self.model, blocks.num_tokens, select=False, proposal=True)
        if config.selector:
            ops.append(self.dense("selector", blocks.num_tokens, layer=config.layers))
            ops.append(self.dense("selected_logits", blocks.num_tokens))
        if config.convolution:
            bindings = (("block_offsets", f"block_offsets.{shape.num_drafts}"),)
            ops = [
                replace(op, bindings=bindings) if isinstance(op, RunSubgraph) else op for op in ops
            ]
        return [
            PrepareProposal(
                blocks.max_spans, tokens_per_sequence=block_size, mask_token=config.mask_token
            ),
            *ops,
            SampleDrafts(blocks.max_spans, first_index=0, rows_per_sequence=block_size),
        ]
