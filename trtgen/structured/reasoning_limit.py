"""Closing a model's reasoning once it has used `max_reasoning_tokens`.

A masked step cannot be queued ahead, so nothing is watched before the limit. There, one look at the
answer tells whether the model still reasons. If it does, masks force the tokens that close the
reasoning. After that, the answer runs without masks again.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Self

from trtgen.kernels.sampling.sampler import Mask
from trtgen.sampling_params import ReasoningSyntax, SamplingParams

INCOMPLETE_CHARACTER = re.compile(
    rb"([\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z"
)
MAX_TOKENS_TO_COMPLETE = 3  # A character may take this many tokens past the limit.

Decode = Callable[[list[int]], bytes]


class ReasoningLimit:
    """The limit of one sequence."""

    def __init__(self, max_tokens: int, syntax: ReasoningSyntax, decode: Decode) -> None:
        self._max_tokens = max_tokens
        self._syntax = syntax
        self._decode = decode
        self._is_over = False  # The model does not reason, and cannot start to.

    @classmethod
    def of(cls, params: SamplingParams, decode: Decode) -> Self | None:
        if params.max_reasoning_tokens is None or params.reasoning_syntax is None:
            return None
        return cls(params.max_reasoning_tokens, params.reasoning_syntax, decode)

    def needs_mask(self, index: int) -> bool:
        """Return whether the answer's token at `index` may have to be forced."""
        return index >= self._max_tokens and not self._is_over

    def follow(self, answer: list[int]) -> None:
        """Learn from the answer so far, which has no drafts, whether the masks can stop."""
        if self.needs_mask(len(answer)):
            text = self._spell(answer)
            may_start = re.search(self._syntax.may_start, text)
            self._is_over = not (may_start or self._is_reasoning(text))

    def narrow(
        self, masks: Iterable[Mask | int], answer: list[int], drafts: Sequence[int]
    ) -> Iterator[Mask | int]:
        """Narrow the masks for the next token, and for the one after each draft.

        Where a grammar does not allow the closing yet, as inside a call, the grammar wins.
        """
        for num_drafts, mask in enumerate(masks):
            if isinstance(mask, int) or not self.needs_mask(len(answer) + num_drafts):
                yield mask
                continue
            narrowed = bytearray(len(mask))
            for token in self._forced([*answer, *drafts[:num_drafts]]):
                narrowed[token // 8] |= mask[token // 8] & (1 << token % 8)
            yield mask if narrowed.count(0) == len(narrowed) else bytes(narrowed)

    def _forced(self, answer: Sequence[int]) -> frozenset[int]:
        """Return the tokens of which one must follow `answer`, or none if any token may."""
        closing = self._syntax.closing
        for num_done in range(min(len(closing) - 1, len(answer)), 0, -1):
            tail = zip(answer[-num_done:], closing, strict=False)
            has_begun = all(token in choices for token, choices in tail)
            if has_begun and self._is_reasoning(self._spell(answer[:-num_done])):
                return closing[num_done]

        text = self._spell(answer)
        may_wait = len(answer) < self._max_tokens + MAX_TOKENS_TO_COMPLETE
        if may_wait and INCOMPLETE_CHARACTER.search(text[-3:]):
            return frozenset()
        return closing[0] if self._is_reasoning(text) else frozenset()

    def _is_reasoning(self, text: bytes) -> bool:
        return bool(re.search(self._syntax.is_open, text))

    def _spell(self, answer: Sequence[int]) -> bytes:
        markers = self._syntax.markers
        pieces = [self._syntax.prefix]
        for is_marker, run in groupby(answer, markers.__contains__):
            tokens = list(run)
            if is_marker:
                pieces += [markers[token] for token in tokens]
            else:
                pieces.append(self._decode(tokens))
        return b"".join(pieces)
