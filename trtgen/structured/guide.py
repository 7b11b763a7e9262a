"""Which tokens one sequence may sample next, by its grammar and its bad words."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import takewhile

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from trtgen.host import threads
from trtgen.kernels.sampling.sampler import DEAD_END, TOO_COMPLEX, Mask, mask_words
from trtgen.structured.bad_words import BadWords

RUN = 16  # so many sequences share a matcher's lock, so threads would only hand their masks over
CACHED_MASKS = 512


class Guide:
    """`start` is a matcher that has read nothing, and `end` the end token of its tokenizer.

    The request's own `stops` are no part of its text, so they come only where the text may end.
    """

    def __init__(
        self,
        start: LLMatcher | None,
        end: int,
        words: BadWords | None,
        stops: frozenset[int],
        vocabulary: int,
    ) -> None:
        self._start, self._end, self._words, self._stops = start, end, words, stops
        self._vocabulary, self._nothing = vocabulary, bytes(4 * mask_words(vocabulary))
        self._matcher_words = mask_words(max(vocabulary, end + 1))
        self.forget()

    def forget(self) -> None:
        """The next `follow` starts from the beginning."""
        self.matcher: LLMatcher | None = None
        self._ahead: memoryview | None = None  # the matcher's next mask, from `compute_ahead`
        self._tail, self._read = b"", 0

    def follow(self, tokens: list[int], prompt_length: int) -> None:
        """Read what is new in a sequence's tokens."""
        new, self._read = tokens[max(self._read, prompt_length) :], len(tokens)
        if self._start:
            self.matcher = self.matcher or self._start.deep_copy()
            self.matcher.consume_tokens(new)
        if self._words:
            self._tail = self._words.extended(self._tail, new)

    def possible(self, drafts: list[int]) -> list[int]:
        """The first drafts, as far as the grammar allows them."""
        drafts = list(takewhile(lambda t: t != self._end and t not in self._stops, drafts))
        return drafts[: self.matcher.validate_tokens(drafts)] if self.matcher else drafts

    def masks(self, drafts: Sequence[int] = ()) -> Iterator[Mask | int]:
        """For the next token, and the one after each draft. An int says why there is none."""
        matcher, tail = self.matcher, self._tail
        yield self._mask(matcher, tail)
        if matcher and drafts:
            matcher = matcher.deep_copy()
        for token in drafts:
            if matcher:
                matcher.consume_token(token)
            if self._words:
                tail = self._words.extended(tail, [token])
            yield self._mask(matcher, tail)

    def _mask(self, matcher: LLMatcher | None, tail: bytes) -> Mask | int:
        mask: Mask = _by_words(self._words, tail, self._stops) if self._words else b""
        if matcher:
            allowed = self._ahead or memoryview(bytearray(matcher.compute_bitmask()))
            self._ahead = None
            if matcher.is_error():
                return TOO_COMPLEX
            _set(allowed, self._end, False)
            allowed = allowed[: len(self._nothing)]
            if padding := -self._vocabulary % 32:
                allowed.cast("I")[-1] &= 0xFFFFFFFF >> padding
            if mask:
                np.frombuffer(allowed, np.uint8)[:] &= np.frombuffer(mask, np.uint8)
            mask, may_end = allowed, matcher.is_accepting()
            for token in self._stops:
                _set(allowed, token, may_end)
        return DEAD_END if self._nothing.startswith(mask) else mask  # which is quicker than ==


def compute_ahead(guides: Iterable[Guide]) -> None:
    """Do the grammars' part of each guide's next mask, on several cores.

    A thread takes rows that are neighbours, so matchers that share a lock are put together.
    """
    by_lock = sorted(guides, key=lambda guide: id(guide._start) if guide.matcher else 0)
    matchers = {guide: guide.matcher for guide in by_lock if guide.matcher}
    if len(matchers) > RUN:
        masks = np.empty((len(matchers), next(iter(matchers))._matcher_words), np.int32)
        rows = [(matcher, row) for row, matcher in enumerate(matchers.values())]
        fill_next_token_bitmask_par(_pool(os.getpid()), rows, masks)
        content, size = masks.data.cast("B"), masks.strides[0]
        for row, guide in enumerate(matchers):
            guide._ahead = content[row * size : (row + 1) * size]


@cache
def mask_threads() -> int:
    return min(threads(), 8)


@cache
def _pool(process: int) -> LLExecutor:
    """A forked process needs its own."""
    return LLExecutor(mask_threads())


@lru_cache(CACHED_MASKS)
def _by_words(words: BadWords, tail: bytes, stops: frozenset[int]) -> bytes:
    mask = words.mask(tail).data
    for token in stops:
        _set(mask, token, True)
    return bytes(mask)


def _set(mask: memoryview, token: int, allowed: bool) -> None:
    index, bit = divmod(token, 8)
    mask[index] = mask[index] & ~(1 << bit) | allowed << bit
