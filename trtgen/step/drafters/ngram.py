"""N-gram drafts (prompt lookup): the tokens that followed an earlier copy of the text's end."""

from trtgen.kernels.span import MAX_DRAFTS
from trtgen.step.drafters.drafter import Drafter
from trtgen.step.model import Model
from trtgen.step.ops import MatchNgrams, Op, StoreTokens
from trtgen.step.shape import PassShape, ProposalShape

NGRAM = "ngram"


class NgramDrafter(Drafter):
    choices = (3, 7, MAX_DRAFTS)
    max_drafts = MAX_DRAFTS
    looks_up = True

    def __init__(self, target: Model) -> None:
        self.vocabulary = target.config.vocabulary

    def update(self, shape: PassShape) -> list[Op]:
        return [StoreTokens(shape.max_spans)]

    def propose(self, shape: ProposalShape) -> list[Op]:
        return [MatchNgrams(shape.num_sequences, shape.num_drafts)]
