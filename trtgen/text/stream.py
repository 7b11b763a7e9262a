"""Turning tokens into text as they arrive."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"  # what a character decodes to while some of its bytes are still to come
CONTEXT = 4  # tokens that are enough to complete a character
MOST_TOKENS = 4 * CONTEXT  # in one decoding, or a run of broken bytes would slow down every step

# What transformers' clean_up_tokenization_spaces takes the spaces from, in its order.
SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
UNSETTLED = re.compile(r" [ 'nrv]*\Z")  # an end of a text that may grow into those


class Detokenizer:
    """A token's text depends on the tokens before it, so each is decoded behind a few of those.

    `tokenizers.DecodeStream` works alike, but it cannot give up what it holds back at the end, and
    it raises on some byte sequences that a model can sample.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._tokens = list(prompt[-MOST_TOKENS:])
        self._given = self._trim()

    def push(self, token: int) -> str:
        self._tokens.append(token)
        new = self._pending()
        if not new or new.endswith(INCOMPLETE):
            if not self._decode([token, token]):  # it is special: a lone space can give "" too
                self._tokens.pop()
            if len(self._tokens) < MOST_TOKENS:
                return ""
        self._given = self._trim().removesuffix(INCOMPLETE)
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
                break
        return text


class TidyDetokenizer(Detokenizer):
    """For tokenizers that drop the spaces before punctuation when they decode."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        super().__init__(decode, [])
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
        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in stops}
        self._by_final: dict[str, tuple[str, ...]] = {}
        for stop in stops:
            self._by_final[stop[-1]] = (*self._by_final.get(stop[-1], ()), stop)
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
