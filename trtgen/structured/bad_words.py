"""Keeping strings out of a text, however the model would split them into tokens."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.sampling.sampler import mask_words

NO_TEXT = b"\xff"  # UTF-8 never has this byte, and it sorts last


class Spellings:
    """The text of each token, to search in. `special` has the ids of those that have only names."""

    def __init__(self, texts: Sequence[bytes], special: Mapping[str, int]) -> None:
        self.texts, self.special = texts, special
        order = sorted(range(len(texts)), key=texts.__getitem__)
        self._order, self._sorted = np.array(order), [texts[token] for token in order]
        self._joined = np.frombuffer(NO_TEXT.join(texts) + NO_TEXT, np.uint8)
        self._ends = np.cumsum([len(text) + 1 for text in texts])

    def containing(self, part: bytes) -> NDArray[np.intp]:
        """In NumPy, which lets the loop's thread run meanwhile."""
        starts = np.flatnonzero(self._joined == part[0])
        for offset, byte in enumerate(part):
            starts = starts[self._joined[starts + offset] == byte]
        return np.searchsorted(self._ends, starts, side="right")

    def starting_with(self, part: bytes) -> NDArray[np.intp]:
        first, last = (bisect_left(self._sorted, text) for text in (part, part + 2 * NO_TEXT))
        return self._order[first:last]


class BadWords:
    """It bans the token that would complete a word. Sequences share it, as it has no state."""

    def __init__(self, words: Sequence[str], spellings: Spellings) -> None:
        self._texts = spellings.texts
        self._allowed = np.arange(32 * mask_words(len(self._texts))) < len(self._texts)
        self._allowed[[spellings.special[w] for w in words if w in spellings.special]] = False
        self._endings = defaultdict[bytes, list[NDArray[np.intp]]](list)  # by a word's beginning
        for word in map(str.encode, words):
            self._allowed[spellings.containing(word)] = False
            for cut in range(1, len(word)):
                self._endings[word[:cut]].append(spellings.starting_with(word[cut:]))

    def extended(self, tail: bytes, tokens: Sequence[int]) -> bytes:
        """The longest end of a text, after these tokens, with which a word begins."""
        for token in tokens:
            tail += self._texts[token]
            while tail and tail not in self._endings:
                tail = tail[1:]
        return tail

    def mask(self, tail: bytes) -> NDArray[np.uint8]:
        allowed = self._allowed.copy()
        for start in range(len(tail)):
            for tokens in self._endings.get(tail[start:], ()):
                allowed[tokens] = False
        return np.packbits(allowed, bitorder="little")
