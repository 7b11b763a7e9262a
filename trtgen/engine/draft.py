"""Fitting an engine, and the model that drafts for it, for speculative decoding."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from trtgen.engine.folder import Engine
from trtgen.engine.load import open_engine, use_engine
from trtgen.engine.locations import Location
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.graph.shapes import DraftBuckets

T = TypeVar("T")

NGRAM = "ngram"
NGRAM_PROPOSALS, DRAFT_PROPOSALS = 15, 4  # each of a draft's costs one of its steps


def with_speculation(
    engine: Engine, speculate: Location | None, use: Callable[[Engine | None], T]
) -> T:
    """Give `engine` the shapes that verify proposals, and `use` its draft, or None."""
    if speculate is None:
        return use(None)
    proposals = NGRAM_PROPOSALS if speculate == NGRAM else DRAFT_PROPOSALS
    if len(engine.reference.tokens) > 1 + proposals:  # else the context has no room for them
        engine.buckets = replace(engine.buckets, proposals=proposals)
    if speculate == NGRAM:
        return use(None)
    try:
        draft = open_engine(speculate)
    except TrtgenError as error:
        raise ArgumentError(f'speculate takes "{NGRAM}" or a draft model. {error}') from error
    return use_engine(draft, lambda draft: use(_fitted(draft, engine)))


def _fitted(draft: Engine, engine: Engine) -> Engine:
    if _vocabulary(draft) != _vocabulary(engine):
        raise ArgumentError(
            f"{draft.folder} cannot draft for {engine.folder}, as their tokenizers differ. "
            f'Take a smaller model of the same family, or speculate="{NGRAM}".'
        )
    if (positions := draft.spec.max_positions) < engine.buckets.max_context:
        raise ArgumentError(
            f"The draft has {positions} positions, and the engine's max_context is "
            f"{engine.buckets.max_context}. Build the engine with max_context={positions}."
        )
    draft.buckets, draft.vocabulary = DraftBuckets(**asdict(engine.buckets)), engine.vocabulary
    draft.plans = engine.plans / f"draft-{draft.manifest.fingerprint}"
    return draft


def _vocabulary(engine: Engine) -> Any:
    """What each id stands for. Ids that stand for nothing, and only pad a model, do not count."""
    if engine.conventions.tokenizer is None:
        return engine.vocabulary
    tokenizer = json.loads(engine.conventions.tokenizer)
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    return tokenizer["model"]["vocab"], added
