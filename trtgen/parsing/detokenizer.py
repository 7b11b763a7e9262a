"""Turning tokens into text as they arrive."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

INCOMPLETE = "\ufffd"  # what a character decodes to while some of its bytes are still to come
CONTEXT = 4  # tokens that are enough to complete a character
MOST_TOKENS = 4 * CONTEXT  # in one decoding, or a run of broken bytes would slow down every step

# What transformers' clean_up_tokenization_spaces takes the spaces from, in its order.
SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
UNSETTLED = re.compile(r" [ 'nrv]*\Z")  # an end of a text that may grow into those

# For tokens of whole characters: the text that each adds behind another such, and its text alone.
KnownTexts = dict[int, tuple[str, str]]


class Detokenizer:
    """A token's text depends on the tokens before it, so each is decoded behind a few of those.

    `tokenizers.DecodeStream` works alike, but it cannot give up what it holds back at the end, and
    it raises on some byte sequences that a model can sample.

    Those of one tokenizer share `known`, if it does not matter which whole token comes before.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        known: KnownTexts | None = None,
    ) -> None:
        self._decode, self._known = decode, known
        self._tokens = list(prompt[-MOST_TOKENS:])
        self._whole = False  # there is one token, of whole characters, and all of them are given
        self._given = self._trim()

    def push(self, token: int) -> str:
        known = self._known if self._whole else None
        if known and token in known:
            self._tokens[0] = token
            new, self._given = known[token]
            return new
        self._tokens.append(token)
        new, self._whole = self._pending(), False
        if not new or new.endswith(INCOMPLETE):
            if not self._decode([token, token]):  # it is special: a lone space can give "" too
                self._tokens.pop()
            if len(self._tokens) < MOST_TOKENS:
                return ""
        self._given = self._trim().removesuffix(INCOMPLETE)
        if known is not None and self._whole:
            known[token] = new, self._given
        return new.removesuffix(INCOMPLETE)

    def flush(self) -> str:
        """All the text that has not been given yet, whole or not."""
        return self._pending()

    def _pending(self) -> str:
        text, given = self._decode(self._tokens), self._given
        if not text.startswith(given):  # a prompt of token ids ended inside a character
            given = given.rstrip(INCOMPLETE)
        return text[len(given) :]

    def _trim(self) -> str:
        """Keep the fewest tokens that start with a whole character, or else the last few.

        Returns their text.
        """
        text = ""
        del self._tokens[: -2 * CONTEXT]
        for count in range(1, len(self._tokens) + 1):
            text = self._decode(self._tokens[-count:])
            if text and not text.startswith(INCOMPLETE):
                del self._tokens[:-count]
                self._whole = count == 1 and INCOMPLETE not in text
                break
        return text


class TidyDetokenizer(Detokenizer):
    """For tokenizers that drop the spaces before punctuation when they decode."""

    def __init__(self, decode: Callable[[Sequence[int]], str], known: KnownTexts | None) -> None:
        super().__init__(decode, [], known)
        self._held = ""

    def push(self, token: int) -> str:
        text = self._held + super().push(token)
        settled = UNSETTLED.sub("", text)
        self._held = text[len(settled) :]
        return _tidied(settled)

    def flush(self) -> str:
        return _tidied(self._held + super().flush())


def _tidied(text: str) -> str:
    for spaced in SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


class StopStrings:
    """Passes text through up to the first stop string, and holds back what may start one.

    The work for a character hardly grows with the number of the strings or with their length.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._initials, self._by_final = _indexed(tuple(stops))
        self._held = ""
        self.found = False

    def push(self, new: str, last: bool) -> str:
        if not self._held and self._initials.isdisjoint(new):
            return new
        text = self._held + new
        for end, final in enumerate(new, len(self._held) + 1):
            if final in self._by_final and text.endswith(self._by_final[final], 0, end):
                self.found = True
                return text[: min(at for stop in self._stops if (at := text.find(stop)) >= 0)]
        cut = len(text) if last else self._first_start(text)
        self._held = text[cut:]
        return text[:cut]

    def _first_start(self, text: str) -> int:
        for at, initial in enumerate(text):
            if initial in self._initials:
                index = bisect_left(self._stops, rest := text[at:])
                if index < len(self._stops) and self._stops[index].startswith(rest):
                    return at
        return len(text)


@lru_cache(16)
def _indexed(stops: tuple[str, ...]) -> tuple[list[str], set[str], dict[str, tuple[str, ...]]]:
    """The strings in order, their first characters, and the strings by their last."""
    final = itemgetter(-1)
    by_final = {key: tuple(group) for key, group in groupby(sorted(stops, key=final), final)}
    return sorted(stops), {stop[0] for stop in stops}, by_final
