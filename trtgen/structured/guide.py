"""The token masks of one sequence, from its grammar, its bad words and its reasoning limit."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par

from trtgen.kernels.sampling.sampler import DEAD_END, TOO_COMPLEX, Mask, mask_words
from trtgen.structured.bad_words import BadWords
from trtgen.structured.matchers import SEQUENCES_PER_LEXER, SharedMatcher, mask_threads
from trtgen.structured.reasoning_limit import ReasoningLimit
from trtgen.structured.vocabulary import Vocabulary

NUM_CACHED_MASKS = 512


class Guide:
    """Follows a sequence's tokens, and says which tokens may come next.

    The request's `stop_tokens` are not part of its text, so they come only where the text may end.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        shared: SharedMatcher | None,
        bad_words: BadWords | None,
        stop_tokens: frozenset[int],
        reasoning_limit: ReasoningLimit | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._shared = shared
        self._bad_words = bad_words
        self._stop_tokens = stop_tokens
        self._reasoning_limit = reasoning_limit
        self._empty_mask = _empty_mask(vocabulary.size)
        if shared:
            shared.users.add(self)
        self.forget()

    def forget(self) -> None:
        """Free the matcher. The next `follow` starts from the beginning of the answer."""
        self._matcher: LLMatcher | None = None
        self._origin: Future[LLMatcher] | None = None  # The matcher that `_matcher` is a copy of.
        self._precomputed: memoryview | None = None  # The next mask, from `compute_ahead`.
        self._answer: list[int] = []
        self._unconsumed: list[int] = []  # The end of the answer, which the matcher has not read.
        self._word_prefix = b""  # The end of the text, as far as a bad word could start with it.

    def needs_mask(self, index: int) -> bool:
        """Return whether a step needs masks, if it samples up to this index of the answer."""
        if self._shared or self._bad_words or not self._reasoning_limit:
            return True
        return self._reasoning_limit.needs_mask(index)

    def follow(self, tokens: list[int], prompt_length: int) -> None:
        """Read those of a sequence's tokens that are new."""
        new_tokens = tokens[prompt_length + len(self._answer) :]
        self._answer += new_tokens
        if self._matcher:
            self._unconsumed += new_tokens
        elif self._shared:
            self._restart(self._shared)
        if self._bad_words:
            self._word_prefix = self._bad_words.prefix_after(self._word_prefix, new_tokens)
        if self._reasoning_limit:
            self._reasoning_limit.follow(self._answer)

    def masks(self, drafts: Sequence[int] = ()) -> Iterator[Mask | int]:
        """Yield the masks for the next token and for the one after each draft.

        DEAD_END or TOO_COMPLEX stands for a mask that does not exist.
        """
        masks = self._masks(drafts)
        if self._reasoning_limit:
            return self._reasoning_limit.narrow(masks, self._answer, drafts)
        return masks

    def _masks(self, drafts: Sequence[int]) -> Iterator[Mask | int]:
        if self._unconsumed:
            self._consume()
        mask = self._mask(self._matcher, self._word_prefix)
        if mask is TOO_COMPLEX:
            mask = self._recover(drafts=())
        yield mask
        if not drafts:
            return
        matcher = self._matcher and self._matcher.deep_copy()
        word_prefix = self._word_prefix
        for index, token in enumerate(drafts):
            if matcher:
                matcher.consume_token(token)
            if self._bad_words:
                word_prefix = self._bad_words.prefix_after(word_prefix, [token])
            mask = self._mask(matcher, word_prefix)
            yield self._recover(drafts[: index + 1]) if mask is TOO_COMPLEX else mask

    def _consume(self) -> None:
        assert self._matcher
        self._matcher.consume_tokens(self._unconsumed)
        self._unconsumed = []

    def _restart(self, shared: SharedMatcher) -> LLMatcher:
        """Read the whole answer with a new copy of the shared matcher."""
        self._origin = shared.compiled
        self._matcher = self._origin.result().deep_copy()
        self._matcher.consume_tokens(self._answer)
        return self._matcher

    def _recover(self, drafts: Sequence[int]) -> Mask | int:
        """Try a failed mask again, as another sequence may have broken the shared lexer.

        This sequence is to blame only if it also fails on a lexer that nothing else has used.
        """
        assert self._shared
        word_prefix = self._word_prefix
        if self._bad_words:
            word_prefix = self._bad_words.prefix_after(word_prefix, drafts)
        while True:
            is_first_to_notice = self._origin is self._shared.compiled
            if is_first_to_notice:
                self._shared.recompile()
            matcher = self._restart(self._shared).deep_copy()
            matcher.consume_tokens(list(drafts))
            mask = self._mask(matcher, word_prefix)
            if is_first_to_notice or mask is not TOO_COMPLEX:
                return mask

    def _mask(self, matcher: LLMatcher | None, word_prefix: bytes) -> Mask | int:
        if not (matcher or self._bad_words):
            return _full_mask(self._vocabulary.size)
        mask: Mask = b""
        if self._bad_words:
            mask = _bad_words_mask(self._bad_words, word_prefix, self._stop_tokens)
        if matcher:
            allowed = self._precomputed or memoryview(bytearray(matcher.compute_bitmask()))
            self._precomputed = None
            if matcher.is_error():
                return TOO_COMPLEX
            # Only llguidance's tokenizer has the end token. Its bit is quicker to read than the
            # matcher's state, but a grammar that names a range of tokens can set it too.
            may_end = False
            if allows(allowed, self._vocabulary.end_token):
                _set_bit(allowed, self._vocabulary.end_token, False)
                may_end = matcher.is_accepting()
            allowed = allowed[: len(self._empty_mask)]
            if num_padding_bits := -self._vocabulary.size % 32:
                allowed.cast("I")[-1] &= 0xFFFFFFFF >> num_padding_bits

            if mask:
                np.frombuffer(allowed, np.uint8)[:] &= np.frombuffer(mask, np.uint8)
            for token in self._stop_tokens:
                _set_bit(allowed, token, may_end)
            mask = allowed
        # Comparing a memoryview with == is slow, and startswith is not.
        return DEAD_END if self._empty_mask.startswith(mask) else mask


def compute_ahead(guides: Iterable[Guide]) -> None:
    """Compute the grammar's part of each guide's next mask, on several cores.

    A thread takes neighbouring rows, so the matchers that share a lock are put side by side.
    """
    by_lock = sorted(guides, key=lambda guide: id(guide._origin))
    matchers = {guide: guide._matcher for guide in by_lock if guide._matcher}
    if len(matchers) <= SEQUENCES_PER_LEXER:  # They share a lock, so threads would gain nothing.
        return
    pool = _thread_pool(os.getpid())
    latest_tokens = []
    for guide, matcher in matchers.items():
        if len(guide._unconsumed) == 1:
            latest_tokens.append((matcher, guide._unconsumed.pop()))
        else:
            guide._consume()
    if latest_tokens:
        consume_token_par(pool, latest_tokens)

    num_tokens = next(iter(matchers))._vocabulary.tokenizer.vocab_size
    masks = np.empty((len(matchers), mask_words(num_tokens)), np.int32)
    rows = [(matcher, row) for row, matcher in enumerate(matchers.values())]
    fill_next_token_bitmask_par(pool, rows, masks)
    mask_bytes = masks.data.cast("B")
    row_size = masks.strides[0]
    for row, guide in enumerate(matchers):
        guide._precomputed = mask_bytes[row * row_size : (row + 1) * row_size]


@cache
def _thread_pool(process_id: int) -> LLExecutor:
    """Return the threads that compute masks.

    The id is part of the cache's key, because a forked process needs a pool of its own.
    """
    return LLExecutor(mask_threads())


@cache
def _empty_mask(vocabulary_size: int) -> bytes:
    return bytes(4 * mask_words(vocabulary_size))


@cache
def _full_mask(vocabulary_size: int) -> bytes:
    return ((1 << vocabulary_size) - 1).to_bytes(4 * mask_words(vocabulary_size), "little")


@lru_cache(NUM_CACHED_MASKS)
def _bad_words_mask(bad_words: BadWords, word_prefix: bytes, stop_tokens: frozenset[int]) -> bytes:
    mask = bad_words.mask(word_prefix).data
    for token in stop_tokens:
        _set_bit(mask, token, True)
    return bytes(mask)


def allows(mask: Mask, token: int) -> int:
    """Return the token's bit of a mask."""
    return mask[token >> 3] >> (token & 7) & 1


def _set_bit(mask: memoryview, token: int, is_allowed: bool) -> None:
    if allows(mask, token) != is_allowed:
        mask[token >> 3] ^= 1 << (token & 7)
