"""Drafts from the text itself: what followed the last time that it ended as it does now."""

from collections.abc import Mapping
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from trtgen.speculative.proposer import S, Subject

NGRAM = "ngram"
SHORTEST_MATCH, LIKELY_MATCH, LONGEST_MATCH = 3, 6, 8


class NgramProposer:
    count = 15

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Subject, str] = WeakKeyDictionary()

    def is_promising(self, sequence: Subject, thrifty: bool) -> bool:
        return _after_match(self._text(sequence), LIKELY_MATCH if thrifty else SHORTEST_MATCH) > 0

    def catch_up_seconds(self, sequence: Subject) -> float:
        return 0

    def seconds(self, sequences: int, count: int) -> float:
        return 0

    def propose(self, counts: Mapping[S, int]) -> dict[S, list[int]]:
        return {sequence: look_up(self._text(sequence), n) for sequence, n in counts.items()}

    def reset(self) -> None:
        self._texts.clear()

    def close(self) -> None:
        self.reset()

    def _text(self, sequence: Subject) -> str:
        """A character for each token, as Python searches strings quickly."""
        text = self._texts.get(sequence, "")
        self._texts[sequence] = text = text + "".join(map(chr, sequence.tokens[len(text) :]))
        return text


def look_up(text: str, count: int) -> list[int]:
    """What followed the latest of the longest matches of the text's end, over and over."""
    starts = (_after_match(text, length) for length in range(LONGEST_MATCH, 0, -1))
    return list(map(ord, islice(cycle(text[next(filter(None, starts), 0) :][:count]), count)))


def _after_match(text: str, length: int) -> int:
    """Where the latest earlier copy of the last `length` tokens ends, or 0."""
    start = text.rfind(text[-length:], 0, -1)
    return 0 if start < 0 else start + length
