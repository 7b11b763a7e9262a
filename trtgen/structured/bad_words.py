"""Keeping strings out of a text, however the model would split them into tokens."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.sampling.sampler import mask_words

SEPARATOR = b"\xff"  # UTF-8 never has this byte, and it sorts last.


class TokenTexts:
    """A searchable list of each token's text. `special_ids` has the tokens with only a name."""

    def __init__(self, texts: Sequence[bytes], special_ids: Mapping[str, int]) -> None:
        self.texts = texts
        self.special_ids = special_ids
        order = sorted(range(len(texts)), key=texts.__getitem__)
        self._sorted_ids = np.array(order)
        self._sorted_texts = [texts[token] for token in order]
        self._joined = np.frombuffer(SEPARATOR.join(texts) + SEPARATOR, np.uint8)
        self._ends = np.cumsum([len(text) + 1 for text in texts])

    def containing(self, part: bytes) -> NDArray[np.intp]:
        """Return the tokens whose text contains `part`. NumPy lets other threads run meanwhile."""
        starts = np.flatnonzero(self._joined == part[0])
        for offset, byte in enumerate(part):
            starts = starts[self._joined[starts + offset] == byte]
        return np.searchsorted(self._ends, starts, side="right")

    def starting_with(self, part: bytes) -> NDArray[np.intp]:
        """Return the tokens whose text starts with `part`."""
        start = bisect_left(self._sorted_texts, part)
        end = bisect_left(self._sorted_texts, part + 2 * SEPARATOR)
        return self._sorted_ids[start:end]


class BadWords:
    """Bans each token that would complete a word. It has no state, so sequences can share it."""

    def __init__(self, words: Sequence[str], tokens: TokenTexts) -> None:
        self._texts = tokens.texts
        num_tokens = len(tokens.texts)
        self._allowed = np.arange(32 * mask_words(num_tokens)) < num_tokens
        self._allowed[[tokens.special_ids[w] for w in words if w in tokens.special_ids]] = False
        # For each proper prefix of a word, the tokens that would complete the word.
        self._completions = defaultdict[bytes, list[NDArray[np.intp]]](list)
        for word in map(str.encode, words):
            self._allowed[tokens.containing(word)] = False
            for cut in range(1, len(word)):
                self._completions[word[:cut]].append(tokens.starting_with(word[cut:]))

    def prefix_after(self, prefix: bytes, tokens: Sequence[int]) -> bytes:
        """Append tokens to `prefix`, and return the longest suffix with which a word starts."""
        for token in tokens:
            prefix += self._texts[token]
            while prefix and prefix not in self._completions:
                prefix = prefix[1:]
        return prefix

    def mask(self, prefix: bytes) -> NDArray[np.uint8]:
        """Return a bit for each token that may follow a text which ends with `prefix`."""
        allowed = self._allowed.copy()
        for start in range(len(prefix)):
            for tokens in self._completions.get(prefix[start:], ()):
                allowed[tokens] = False
        return np.packbits(allowed, bitorder="little")
