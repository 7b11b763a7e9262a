"""Which drafter the setting `speculate` stands for."""

from trtgen.engine.folder import Engine
from trtgen.engine.load import open_engine
from trtgen.engine.locations import Location
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.step.drafters.draft_model import DraftModelDrafter, check_draft_model
from trtgen.step.drafters.drafter import Drafter
from trtgen.step.drafters.ngram import NGRAM, NgramDrafter
from trtgen.step.model import Model, ModelWeights


def open_draft_engine(speculate: Location, target: Engine) -> Engine | None:
    """Open the engine with the drafter's weights, and build it if needed. N-grams have none."""
    if speculate == NGRAM:
        return None
    try:
        draft = open_engine(speculate)
    except TrtgenError as error:
        raise ArgumentError(f'speculate takes "{NGRAM}" or a draft model. {error}') from error
    check_draft_model(draft, target)
    return draft


def make_drafter(target: Model, weights: ModelWeights | None, num_drafts: int | None) -> Drafter:
    """`num_drafts` is the setting `num_draft_tokens`, which fixes the number of drafts."""
    drafter = _drafter_for(target, weights)
    if num_drafts is not None:
        if num_drafts > drafter.max_drafts:
            raise ArgumentError(
                f"num_draft_tokens is {num_drafts}, and at most {drafter.max_drafts} are possible "
                "with this model and drafter."
            )
        drafter.choices = (num_drafts,)
    return drafter


def _drafter_for(target: Model, weights: ModelWeights | None) -> Drafter:
    return NgramDrafter(target) if weights is None else DraftModelDrafter(target, weights)
