"""Which tokens one sequence may sample next, by its grammar and its bad words."""

from collections.abc import Iterator, Sequence, Set
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher

from trtgen.kernels.sampling.sampler import DEAD_END, TOO_COMPLEX, mask_words
from trtgen.text.bad_words import BadWords, Mask


class Guide:
    """`start` is a matcher that has read nothing, and `end` the end token of its tokenizer.

    The request's own `stops` are no part of its text, so they come only where the text may end.
    """

    def __init__(
        self,
        start: LLMatcher | None,
        end: int,
        words: BadWords | None,
        stops: Set[int],
        vocabulary: int,
    ) -> None:
        self._start, self._end, self._words, self._stops = start, end, words, stops
        self._vocabulary, self._bytes = vocabulary, 4 * mask_words(vocabulary)
        self.forget()

    def forget(self) -> None:
        """The next `follow` starts from the beginning."""
        self._matcher: LLMatcher | None = None
        self._tail, self._read = b"", 0

    def follow(self, tokens: list[int], prompt_length: int) -> None:
        """Read what is new in a sequence's tokens."""
        new, self._read = tokens[max(self._read, prompt_length) :], len(tokens)
        if self._start:
            self._matcher = self._matcher or self._start.deep_copy()
            self._matcher.consume_tokens(new)
        if self._words:
            self._tail = self._words.extended(self._tail, new)

    def possible(self, drafts: list[int]) -> list[int]:
        """The first drafts, as far as the grammar allows them."""
        drafts = list(takewhile(lambda t: t != self._end and t not in self._stops, drafts))
        return drafts[: self._matcher.validate_tokens(drafts)] if self._matcher else drafts

    def masks(self, drafts: Sequence[int] = ()) -> Iterator[bytes | int]:
        """For the next token, and the one after each draft. An int says why there is none."""
        matcher, tail = self._matcher, self._tail
        yield self._mask(matcher, tail)
        if matcher and drafts:
            matcher = matcher.deep_copy()
        for token in drafts:
            if matcher:
                matcher.consume_token(token)
            if self._words:
                tail = self._words.extended(tail, [token])
            yield self._mask(matcher, tail)

    def _mask(self, matcher: LLMatcher | None, tail: bytes) -> bytes | int:
        mask = self._words.mask(tail) if self._words else None
        if matcher:
            allowed = np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()
            if matcher.is_error():
                return TOO_COMPLEX
            for token in self._end, *range(self._vocabulary, 8 * self._bytes):
                _set(allowed, token, False)
            mask = allowed[: self._bytes] if mask is None else allowed[: self._bytes] & mask
        assert mask is not None
        may_end = not matcher or matcher.is_accepting()
        for token in self._stops:
            _set(mask, token, may_end)
        return mask.tobytes() if mask.any() else DEAD_END


def _set(mask: Mask, token: int, allowed: bool) -> None:
    index, bit = divmod(token, 8)
    mask[index] = mask.item(index) & ~(1 << bit) | allowed << bit
