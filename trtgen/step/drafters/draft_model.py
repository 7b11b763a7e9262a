"""Drafts from a smaller model with the same tokenizer."""

import json
from typing import Any

from trtgen.engine.folder import Engine
from trtgen.errors import ArgumentError
from trtgen.kernels.span import MAX_DRAFTS
from trtgen.step.drafters.drafter import Drafter
from trtgen.step.drafters.ngram import NGRAM
from trtgen.step.forward import all_layers, embed, lm_head
from trtgen.step.model import Model, ModelWeights
from trtgen.step.ops import Op, PrepareProposal, SampleDrafts
from trtgen.step.shape import PassShape, ProposalShape


class DraftModelDrafter(Drafter):
    model: Model
    choices = (1, 3, 5)  # Each draft costs a pass through the whole draft model.
    max_drafts = MAX_DRAFTS

    def __init__(self, target: Model, weights: ModelWeights) -> None:
        self.model = Model(weights, target)
        self.vocabulary = weights.config.vocabulary

    def update(self, shape: PassShape) -> list[Op]:
        return [*embed(self.model, shape), *all_layers(self.model, shape)]

    def propose(self, shape: ProposalShape) -> list[Op]:
        one_token = self.proposal_pass(shape)
        ops: list[Op] = []
        for index in range(shape.num_drafts):
            ops += [
                PrepareProposal(shape.num_sequences, slot_index=index),
                *embed(self.model, one_token),
                *all_layers(self.model, one_token),
                *lm_head(self.model, shape.num_sequences, select=False, proposal=True),
                SampleDrafts(shape.num_sequences, first_index=index + 1),
            ]
        return ops


def check_draft_model(draft: Engine, target: Engine) -> None:
    """Refuse a model that cannot draft for the target."""
    if _token_meanings(draft) != _token_meanings(target):
        raise ArgumentError(
            f"{draft.folder} cannot draft for {target.folder}, as their tokenizers differ. "
            f'Take a smaller model of the same family, or speculate="{NGRAM}".'
        )
    if any(layer.recurrent for layer in draft.config.each_layer):
        raise ArgumentError(
            f"{draft.folder} has recurrent layers, so it cannot be a draft model. "
            f'Use speculate="mtp", a draft head, or speculate="{NGRAM}".'
        )


def _token_meanings(engine: Engine) -> Any:
    """Return what each token id stands for. Ids that only pad the model's matrices do not count."""
    if engine.conventions.tokenizer is None:
        return engine.config.vocabulary
    tokenizer = json.loads(engine.conventions.tokenizer)
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    return tokenizer["model"]["vocab"], added
