"""Drafts from an EAGLE-3 head or an MTP layer, which runs once for each draft.

The head's input at position p is hidden state p and token p + 1, and it guesses token p + 2.
The first pass starts from the target's last valid hidden state, and the others from the output of
the pass before.
"""

from dataclasses import replace

from trtgen.kernels.span import MAX_DRAFTS
from trtgen.step.drafters.head import HeadDrafter
from trtgen.step.forward import decoder_layer, lm_head
from trtgen.step.ops import Op, PrepareProposal, SampleDrafts
from trtgen.step.shape import ProposalShape


class EagleDrafter(HeadDrafter):
    choices = (1, 3, 5)
    max_drafts = MAX_DRAFTS
    lookahead = 1

    def propose(self, shape: ProposalShape) -> list[Op]:
        num_sequences = shape.num_sequences
        select = self.dense("select", num_sequences)
        ops: list[Op] = [replace(select, bindings=(("residual", "hidden"),))]
        for index in range(shape.num_drafts):
            layer = decoder_layer(self.model, 0, self.proposal_pass(shape))
            if index and self.model.config.feeds_normed:
                layer[0] = self.dense("normed_qkv", num_sequences)
            ops += [
                PrepareProposal(num_sequences, slot_index=index, shift=1),
                *layer,
                *lm_head(self.model, num_sequences, select=False, proposal=True),
                SampleDrafts(num_sequences, first_index=index + 1),
            ]
        return ops
