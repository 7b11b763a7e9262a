"""Reading a text that arrives in pieces, for parsers that are written as generators.

A method that needs more text yields, and goes on when it is resumed after the next piece. So a
parser reads like one that has the whole text, with `yield from` before each call.
"""

import re
from collections.abc import Callable, Generator, Mapping
from functools import lru_cache
from typing import TypeVar

# A marker that is a token is stored as a surrogate, which no decoded text can hold. So the same
# characters are only text when the model spells them out with ordinary tokens.
FIRST_STAND_IN = 0xD800
# The characters that matter for finding the end of a JSON value.
JSON_STRUCTURE = re.compile(r'\\.?|["{}\[\]<\ud800-\udfff]', re.S)

T = TypeVar("T")
Reading = Generator[None, None, T]


class TextReader:
    """The unread part of an answer. Its methods take markers in the form that `marked` returns."""

    def __init__(self, marker_tokens: Mapping[int, str]) -> None:
        self.unread = ""
        self.is_complete = False  # No more text will arrive.
        self.is_cut_off = False  # The answer ended at its length limit.
        self._marker_tokens = marker_tokens
        self._stand_ins = {token: chr(FIRST_STAND_IN + n) for n, token in enumerate(marker_tokens)}
        self._names = {ord(self._stand_ins[token]): name for token, name in marker_tokens.items()}
        self._recording: list[str] | None = None

    def feed(self, token: int | None, text: str, last: bool) -> None:
        if token in self._stand_ins:
            text = text.removesuffix(self._marker_tokens[token]) + self._stand_ins[token]
        self.unread += text
        if last:
            self.is_complete = True
            self.is_cut_off = token is not None

    def marked(self, text: str) -> str:
        """Replace the name of each marker token with its stand-in."""
        for code, name in self._names.items():
            text = text.replace(name, chr(code))
        return text

    def spelled(self, text: str) -> str:
        """Replace each stand-in with the name of its marker."""
        return text if text.isascii() else text.translate(self._names)

    def start_recording(self) -> None:
        """Remember all that is read from here on, in case it turns out not to be a call."""
        self._recording = []

    def recorded(self) -> str:
        return "".join(self._recording or ())

    def stop_recording(self) -> str:
        """Return what has been read since `start_recording`."""
        recorded = self.recorded()
        self._recording = None
        return recorded

    def rewind(self) -> None:
        """Go back to where the recording started."""
        self.unread = self.stop_recording() + self.unread

    def take(self, num_characters: int) -> str:
        text = self.unread[:num_characters]
        self.unread = self.unread[num_characters:]
        if self._recording is not None:
            self._recording.append(text)
        return text

    def sees(self, marker: str) -> Reading[bool]:
        """Return whether the marker comes next, after any whitespace."""
        while True:
            ahead = self.unread.lstrip()
            if ahead.startswith(marker):
                return True
            if self.is_complete or not marker.startswith(ahead):
                return False
            yield

    def sees_end(self) -> Reading[bool]:
        """Return whether only whitespace is left, and the model ended the answer by itself."""
        while not self.unread.strip():
            if self.is_complete:
                return not self.is_cut_off
            yield
        return False

    def skip(self, marker: str) -> Reading[bool]:
        """Read the marker and the whitespace before it, if it comes next."""
        if not (yield from self.sees(marker)):
            return False
        self.take(self.unread.index(marker) + len(marker))
        return True

    def expect(self, marker: str) -> Reading[None]:
        if not (yield from self.skip(marker)):
            raise ValueError(f"{marker!r} is missing.")

    def skip_whitespace(self, characters: str | None = None) -> Reading[None]:
        while True:
            self.take(len(self.unread) - len(self.unread.lstrip(characters)))
            if self.unread or self.is_complete:
                return
            yield

    def read_until(self, markers: tuple[str, ...], output: list[str]) -> Reading[str | None]:
        """Move text to `output` up to the first marker. Return that marker, or None at the end.

        The marker and the whitespace before it stay unread. So does whitespace at the end.
        """
        whole, whole_or_begun = _marker_patterns(markers)
        while True:
            found = (whole if self.is_complete else whole_or_begun).search(self.unread)
            before = self.unread[: found.start()] if found else self.unread
            output.append(self.take(len(before.rstrip())))
            if found and found[0] in markers:
                return found[0]
            if self.is_complete:
                return None
            yield

    def read_through(self, marker: str) -> Reading[str]:
        """Return all the text before the marker, and read the marker too."""
        pieces: list[str] = []
        if not (yield from self.read_until((marker,), pieces)):
            raise ValueError(f"{marker!r} is missing.")
        yield from self.skip_into(marker, pieces)
        return "".join(pieces).removesuffix(marker)

    def skip_into(self, marker: str, output: list[str]) -> Reading[None]:
        """Move the next marker, and the whitespace before it, to `output`."""
        if (yield from self.sees(marker)):
            output.append(self.take(self.unread.index(marker) + len(marker)))

    def read_rest(self, output: list[str]) -> Reading[None]:
        while True:
            output.append(self.take(len(self.unread)))
            if self.is_complete:
                return
            yield

    def read_json(self, on_piece: Callable[[str], None] | None = None) -> Reading[str]:
        """Read a JSON object or array, or up to a marker outside its strings, and return the text.

        The text is not checked. `on_piece` gets each piece of it as it arrives.
        """
        yield from self.skip_whitespace()
        if not self.unread.startswith(("{", "[")):
            raise ValueError("A JSON object is missing.")
        pieces = []
        scanner = _JsonScanner()
        while True:
            length = scanner.scan(self.unread, self.is_complete)
            if length:
                piece = self.spelled(self.take(length))
                pieces.append(piece)
                if on_piece:
                    on_piece(piece)
            if scanner.is_done or self.is_complete:
                return "".join(pieces)
            yield


class _JsonScanner:
    def __init__(self) -> None:
        self.is_done = False
        self._depth = 0
        self._in_string = False

    def scan(self, text: str, is_last: bool) -> int:
        """Return how many leading characters of `text` belong to the JSON value."""
        for found in JSON_STRUCTURE.finditer(text):
            sign = found[0]
            if sign == "\\" and not is_last:
                return found.start()  # The escaped character has not arrived yet.
            if sign == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                continue
            elif sign in ("{", "["):
                self._depth += 1
            elif sign in ("}", "]"):
                self._depth -= 1
                if self._depth == 0:
                    self.is_done = True
                    return found.end()
            else:
                self.is_done = True
                return found.start()
        return len(text)


@lru_cache(256)
def _marker_patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for the markers, and one that also finds a marker begun at the end."""
    whole = [re.escape(marker) for marker in markers]
    begun = [re.escape(marker[:n]) + r"\Z" for marker in markers for n in range(1, len(marker))]
    never = ["(?!)"]
    return re.compile("|".join(whole or never)), re.compile("|".join(whole + begun or never))
