"""When a step verifies draft tokens.

A verification step is paid for in advance, as if all its drafts were rejected, and each accepted
one earns a step back. There are two accounts. The balance, which all sequences share, bounds the
time that is lost, however many they are and however short. A sequence's own credit keeps it from
spending what the others have earned.
"""

from trtgen.core.sequence import Sequence
from trtgen.executor.protocol import Executor
from trtgen.kernels.span import MAX_CHUNKS
from trtgen.speculative.proposer import Proposer

MOST_CREDIT, MOST_BALANCE = 8.0, 16.0  # in plain steps
OVERDRAFT = 1.0  # in plain steps, and only for drafts that are likely to be right
# For each plain step, so that speculation is tried again now and then.
ALLOWANCE, OWN_ALLOWANCE = 0.01, 0.02
# The device idles while the host reads one step's tokens and sends the next.
HOST_SECONDS, HOST_SECONDS_EACH = 150e-6, 8e-6


class Speculation:
    def __init__(self, executor: Executor, proposer: Proposer) -> None:
        self._executor, self.proposer = executor, proposer
        self._balance = 0.0  # in seconds
        self._decoding = 1  # sequences in the latest step
        self._drained = False  # the queue has run empty for the sake of drafts

    def wanted(
        self, decoding: list[Sequence], has_prompts: bool, in_flight: bool
    ) -> dict[Sequence, int]:
        """How many drafts would pay for which sequences, if the next step had them.

        They leave half of the step's chunks and rows to prompts, if there are any.
        """
        limits, shares = self._executor.limits, 2 if has_prompts else 1
        if not 0 < len(decoding) <= MAX_CHUNKS // shares:
            return {}
        plain = self._executor.seconds(len(decoding))
        most = min(self.proposer.count, limits.max_rows // shares // len(decoding) - 1)
        if most < 1 or (funds := self._balance + OVERDRAFT * plain) < 0:
            return {}
        dearest = self._extra_seconds(decoding, dict.fromkeys(decoding, most))
        thrifty = self._balance < dearest + _turn_around(decoding)
        counts = {}
        for sequence in decoding:
            valid = limits.max_context if sequence.long_rope else limits.longrope_threshold
            end = min(len(sequence.prompt) + sequence.limit - 1, valid)
            count = int(min(most, end - len(sequence.tokens) - sequence.pending))
            catch_up = self.proposer.catch_up_seconds(sequence)
            affordable = sequence.credit >= 0 and catch_up <= funds
            if count > 0 and affordable and self.proposer.is_promising(sequence, thrifty):
                counts[sequence], funds = count, funds - catch_up
        if not counts or self._price(decoding, counts) >= max(counts.values()):
            return {}
        self._drained |= in_flight
        return counts

    def drafts(
        self, decoding: list[Sequence], counts: dict[Sequence, int]
    ) -> dict[Sequence, list[int]]:
        """For a step that is about to be submitted."""
        if not decoding:
            return {}
        self._decoding = len(decoding)
        if self._drained:  # also if the tokens that came meanwhile have ended the promise
            self._balance, self._drained = self._balance - _turn_around(decoding), False
        price = self._price(decoding, counts) if counts else 0
        for sequence in decoding:
            _earn(sequence, -price if sequence in counts else OWN_ALLOWANCE)
        if not counts:
            self._deposit(ALLOWANCE)
            return {}
        self._balance -= self._extra_seconds(decoding, counts)
        self._balance -= sum(map(self.proposer.catch_up_seconds, counts))
        drafts = self.proposer.propose(counts)
        for sequence, tokens in drafts.items():
            if sequence.guide:
                sequence.guide.follow(sequence.tokens, len(sequence.prompt))
                drafts[sequence] = sequence.guide.possible(tokens)
        return {sequence: tokens for sequence, tokens in drafts.items() if tokens}

    def settle(self, sequence: Sequence, proposed: int, accepted: int) -> None:
        sequence.proposed += proposed
        sequence.accepted += accepted
        _earn(sequence, accepted)
        self._deposit(accepted / self._decoding)

    def _deposit(self, steps: float) -> None:
        plain = self._executor.seconds(self._decoding)
        self._balance = min(self._balance + steps * plain, MOST_BALANCE * plain)

    def _price(self, decoding: list[Sequence], counts: dict[Sequence, int]) -> float:
        """Each one's share of the tokens that plain steps would give in the extra time."""
        steps = self._extra_seconds(decoding, counts) / self._executor.seconds(len(decoding))
        return steps * len(decoding) / len(counts)

    def _extra_seconds(self, decoding: list[Sequence], counts: dict[Sequence, int]) -> float:
        seconds, plain = self._executor.seconds, len(decoding)
        proposing = self.proposer.seconds(len(counts), max(counts.values()))
        verifying = seconds(plain + sum(counts.values())) + _turn_around(decoding)
        return proposing + verifying - seconds(plain)


def _turn_around(decoding: list[Sequence]) -> float:
    return HOST_SECONDS + HOST_SECONDS_EACH * len(decoding)


def _earn(sequence: Sequence, steps: float) -> None:
    sequence.credit = min(sequence.credit + steps, MOST_CREDIT)
