"""Incremental detokenization: turning tokens into text as they arrive."""

import re
from collections.abc import Callable, Container, Sequence

INCOMPLETE = "\ufffd"  # A character decodes to this while some of its bytes are still to come.
MAX_CHARACTER_TOKENS = 4  # A character has at most four bytes.
# The most tokens to decode at once. Without a limit, a run of broken bytes would slow every step.
MAX_WINDOW = 4 * MAX_CHARACTER_TOKENS

# transformers' clean_up_tokenization_spaces takes the spaces out of these, in this order.
SPACED_PUNCTUATION = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
MAY_BECOME_PUNCTUATION = re.compile(r" [ 'nrv]*\Z")

Decode = Callable[[Sequence[int]], str]
# For each token of whole characters: the text that it adds after another such token, and its text
# when it is decoded alone.
TextCache = dict[int, tuple[str, str]]


class Detokenizer:
    """Decodes each token behind a window of earlier ones, since its text depends on those.

    `tokenizers.DecodeStream` works alike, but it cannot give up the text that it holds back at the
    end, and it raises on some byte sequences that a model can sample.

    The detokenizers of one tokenizer share a `cache`, if a token adds the same text after any token
    of whole characters. No text is held back past one of the `markers`, as a parser acts on those.
    """

    def __init__(
        self,
        decode: Decode,
        prompt: Sequence[int],
        cache: TextCache | None = None,
        markers: Container[int] = (),
    ) -> None:
        self._decode = decode
        self._cache = cache
        self._markers = markers
        self._window = list(prompt[-MAX_WINDOW:])
        self._is_settled = False  # The window is one token of whole characters, all given out.
        self._given = self._shrink_window()  # This part of the window's text has been given out.

    def push(self, token: int) -> str:
        """Return the text that a token completes."""
        cache = self._cache if self._is_settled else None
        if cache and token in cache:
            self._window[0] = token
            new, self._given = cache[token]
            return new

        self._window.append(token)
        self._is_settled = False
        new = self._pending()
        if not new or new.endswith(INCOMPLETE):
            # A special token has no text even when doubled. A lone space may have none just once.
            if not self._decode([token, token]):
                self._window.pop()
            if token in self._markers:
                self._given = self._shrink_window()
                return new
            if len(self._window) < MAX_WINDOW:
                return ""
        self._given = self._shrink_window().removesuffix(INCOMPLETE)
        if cache is not None and self._is_settled:
            cache[token] = new, self._given
        return new.removesuffix(INCOMPLETE)

    def flush(self) -> str:
        """Return all the text that is held back, even if its last character is incomplete."""
        return self._pending()

    def _pending(self) -> str:
        text = self._decode(self._window)
        given = self._given
        if not text.startswith(given):  # A prompt of token ids has ended inside a character.
            given = given.rstrip(INCOMPLETE)
        return text[len(given) :]

    def _shrink_window(self) -> str:
        """Keep the fewest tokens that start with a whole character, or else the last few.

        Return the text of the tokens that are kept.
        """
        text = ""
        del self._window[: -2 * MAX_CHARACTER_TOKENS]
        for num_tokens in range(1, len(self._window) + 1):
            text = self._decode(self._window[-num_tokens:])
            if text and not text.startswith(INCOMPLETE):
                del self._window[:-num_tokens]
                self._is_settled = num_tokens == 1 and INCOMPLETE not in text
                break
        return text


class CleanUpDetokenizer(Detokenizer):
    """For tokenizers whose `clean_up_tokenization_spaces` drops the spaces before punctuation."""

    _held = ""

    def push(self, token: int) -> str:
        text = self._held + super().push(token)
        settled = text if token in self._markers else MAY_BECOME_PUNCTUATION.sub("", text)
        self._held = text[len(settled) :]
        return _clean_up(settled)

    def flush(self) -> str:
        return _clean_up(self._held + super().flush())


def _clean_up(text: str) -> str:
    for spaced in SPACED_PUNCTUATION:
        text = text.replace(spaced, spaced.strip())
    return text
