"""Whether speculation is likely to pay for one sequence."""

from dataclasses import dataclass, field

SHORTEST_MATCH, LONGEST_MATCH = 3, 8  # of n-grams
# Credit is time that speculation may lose, in plain steps.
FIRST_CREDIT, MOST_CREDIT = 2.0, 8.0
ALLOWANCE = 0.02  # for each plain step, so that it is tried again now and then


@dataclass
class Prospects:
    credit: float = FIRST_CREDIT
    _ngrams: set[tuple[int, ...]] = field(default_factory=set)
    _indexed: int = 0

    def earn(self, steps: float) -> None:
        self.credit = min(self.credit + steps, MOST_CREDIT)

    def repeats(self, tokens: list[int]) -> bool:
        """Whether the end of `tokens` comes earlier in them too. They may only have grown."""
        earlier = tokens[self._indexed : -1]
        self._ngrams.update(zip(*(earlier[n:] for n in range(SHORTEST_MATCH)), strict=False))
        self._indexed = max(0, len(tokens) - SHORTEST_MATCH)
        return tuple(tokens[-SHORTEST_MATCH:]) in self._ngrams
