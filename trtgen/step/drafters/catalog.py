"""Which drafter the setting `speculate` stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtgen.engine.draft_head import DraftHeadEngine, open_draft_head
from trtgen.engine.folder import Engine, is_engine
from trtgen.engine.load import open_engine
from trtgen.engine.locations import Location, canonical
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.kernels.delta.state import MAX_RECURRENT_DRAFTS
from trtgen.models.draft_heads.catalog import method_of
from trtgen.models.draft_heads.config import DraftHeadConfig
from trtgen.step.drafters.dflash import DFlashDrafter
from trtgen.step.drafters.draft_model import DraftModelDrafter, check_draft_model
from trtgen.step.drafters.drafter import Drafter
from trtgen.step.drafters.eagle import EagleDrafter
from trtgen.step.drafters.ngram import NGRAM, NgramDrafter
from trtgen.step.model import Model, ModelWeights

MTP = "mtp"

DraftEngine = Engine | DraftHeadEngine


def open_draft_engine(speculate: Location, target: Engine) -> DraftEngine | None:
    """Open the engine with the drafter's weights, and build it if needed. N-grams have none."""
    if speculate == NGRAM:
        return None
    if speculate == MTP:
        return open_draft_head(target.manifest.source, "mtp", target)
    with _naming_the_setting():
        source = canonical(speculate)
        method = None if is_engine(Path(source)) else method_of(source)
    if method:
        return open_draft_head(source, method, target)
    with _naming_the_setting():
        draft = open_engine(speculate)
    check_draft_model(draft, target)
    return draft


def make_drafter(target: Model, weights: ModelWeights | None, num_drafts: int | None) -> Drafter:
    """Make the drafter for a target model.

    `num_drafts` is the setting `num_draft_tokens`, which fixes the number of drafts.
    """
    drafter = _drafter_for(target, weights)
    if any(layer.recurrent for layer in target.config.each_layer):
        drafter.max_drafts = min(drafter.max_drafts, MAX_RECURRENT_DRAFTS)
        drafter.choices = tuple(sorted({min(n, drafter.max_drafts) for n in drafter.choices}))
    if num_drafts is not None:
        if num_drafts > drafter.max_drafts:
            raise ArgumentError(
                f"num_draft_tokens is {num_drafts}, and at most {drafter.max_drafts} are possible "
                "with this model and drafter."
            )
        drafter.choices = (num_drafts,)
        drafter.is_fixed = True
    return drafter


def _drafter_for(target: Model, weights: ModelWeights | None) -> Drafter:
    if weights is None:
        return NgramDrafter(target)
    if not isinstance(weights.config, DraftHeadConfig):
        return DraftModelDrafter(target, weights)
    if weights.config.method == "dflash":
        return DFlashDrafter(target, weights)
    return EagleDrafter(target, weights)


@contextmanager
def _naming_the_setting() -> Iterator[None]:
    try:
        yield
    except TrtgenError as error:
        raise ArgumentError(
            f'speculate takes "{NGRAM}", "{MTP}", a draft head or a draft model. {error}'
        ) from error
