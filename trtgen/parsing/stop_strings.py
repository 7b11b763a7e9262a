"""Finding a request's stop strings in a text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class StopStrings:
    """Passes text through up to the first stop string, and holds back what may start one.

    The work for a character hardly grows with the number of stop strings or with their length.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None  # This is the stop string that has ended the text.
        self._stops, self._first_characters, self._by_last_character = _index(tuple(stops))
        self._held = ""

    def push(self, new: str, last: bool) -> str:
        """Return the text that is now known to come before any stop string."""
        if not self._held and self._first_characters.isdisjoint(new):
            return new
        text = self._held + new
        for end, character in enumerate(new, len(self._held) + 1):
            candidates = self._by_last_character.get(character)
            if candidates and text.endswith(candidates, 0, end):
                self.found = min((stop for stop in self._stops if stop in text), key=text.index)
                return text[: text.index(self.found)]
        cut = len(text) if last else self._first_possible_start(text)
        self._held = text[cut:]
        return text[:cut]

    def _first_possible_start(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters:
                rest = text[start:]
                index = bisect_left(self._stops, rest)
                if index < len(self._stops) and self._stops[index].startswith(rest):
                    return start
        return len(text)


class _Index(NamedTuple):
    sorted_stops: list[str]
    first_characters: set[str]
    by_last_character: dict[str, tuple[str, ...]]


@lru_cache(16)
def _index(stops: tuple[str, ...]) -> _Index:
    groups: dict[str, list[str]] = {}
    for stop in stops:
        groups.setdefault(stop[-1], []).append(stop)
    by_last_character = {character: tuple(group) for character, group in groups.items()}
    return _Index(sorted(stops), {stop[0] for stop in stops}, by_last_character)
