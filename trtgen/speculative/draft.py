"""Drafts from a smaller model. Its KV cache goes by the target's block tables."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trtgen.engine.folder import Engine
from trtgen.errors import ArgumentError
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import Executor
from trtgen.kernels.span import Span
from trtgen.speculative.ngram import NGRAM
from trtgen.speculative.proposer import S, Subject
from trtgen.step.batch import Batch


class DraftProposer:
    """The draft samples with each sequence's own noise, and so often samples the same token."""

    count = 4  # each costs one of its steps

    def __init__(self, executor: Executor, vocabulary: int, longrope: bool) -> None:
        """`vocabulary` is the target's. `longrope` says that the draft has long angles too."""
        self._executor, self._vocabulary, self._longrope = executor, vocabulary, longrope

    def is_promising(self, sequence: Subject, thrifty: bool) -> bool:
        return True

    def catch_up_seconds(self, sequence: Subject) -> float:
        """Its share of full steps."""
        start, end, full = sequence.drafted, len(sequence.tokens), self._executor.limits.max_tokens
        return self._executor.seconds(full, full * (start + end) // 2) * (end - start) / full

    def seconds(self, sequences: int, count: int) -> float:
        return count * self._executor.seconds(sequences)

    def propose(self, counts: Mapping[S, int]) -> dict[S, list[int]]:
        executor, first = self._executor, Batch()
        for sequence in counts:
            self._catch_up(sequence, executor.limits.max_tokens // len(counts))
            first.spans.append(self._unread(sequence, len(sequence.tokens), samples=1))
            if sequence.sampler.has_penalties:
                penalties = sequence.penalties()
                known = penalties["token"] < executor.vocabulary
                first.penalties[sequence.slot] = penalties[known]
        executor.submit(first)
        steps = [list(counts)]
        for index in range(1, max(counts.values())):
            steps.append([sequence for sequence, count in counts.items() if count > index])
            spans = [self._span(s, [~s.slot], len(s.tokens) + index - 1, 1) for s in steps[-1]]
            executor.submit(Batch(spans))

        drafts: dict[S, list[int]] = {sequence: [] for sequence in counts}
        for sequences in steps:
            for sequence, sample in zip(sequences, executor.collect().samples, strict=True):
                drafts[sequence].append(max(0, min(sample.token, self._vocabulary - 1)))
        return drafts

    def reset(self) -> None:
        self._executor.reset()

    def close(self) -> None:
        self._executor.close()

    def _catch_up(self, sequence: Subject, leave: int) -> None:
        """Plain steps skip the draft, so it reads what it has missed, but for a few tokens."""
        while (missed := len(sequence.tokens) - sequence.drafted) > leave:
            end = sequence.drafted + min(missed - 1, self._executor.limits.max_tokens)
            self._executor.submit(Batch([self._unread(sequence, end, samples=0)]))
            self._executor.collect()

    def _unread(self, sequence: Subject, end: int, samples: int) -> Span:
        """Models may pad their vocabularies differently, with ids that have no meaning."""
        start, last = sequence.drafted, self._executor.vocabulary - 1
        tokens, sequence.drafted = [min(t, last) for t in sequence.tokens[start:end]], end
        return self._span(sequence, tokens, start, samples)

    def _span(self, s: Subject, tokens: list[int], start: int, samples: int) -> Span:
        long = s.long_rope and self._longrope
        return Span(tokens, start, s.block_table, samples, s.slot, s.sampler, long)


def limits_with_draft(limits: Limits, engine: Engine, draft: Engine) -> Limits:
    """Refuse a draft that does not fit the engine."""
    if _vocabulary(draft) != _vocabulary(engine):
        raise ArgumentError(
            f"{draft.folder} cannot draft for {engine.folder}, as their tokenizers differ. "
            f'Take a smaller model of the same family, or speculate="{NGRAM}".'
        )
    if (positions := draft.config.max_positions) < limits.max_context and not limits.may_shrink:
        raise ArgumentError(
            f"The draft has {positions} positions, and max_context is {limits.max_context}. "
            f"Pass max_context={positions}."
        )
    return replace(limits, max_context=min(positions, limits.max_context))


def _vocabulary(engine: Engine) -> Any:
    """What each id stands for. Ids that stand for nothing, and only pad a model, do not count."""
    if engine.conventions.tokenizer is None:
        return engine.config.vocabulary
    tokenizer = json.loads(engine.conventions.tokenizer)
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    return tokenizer["model"]["vocab"], added
