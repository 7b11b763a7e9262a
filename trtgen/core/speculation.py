"""When a step verifies draft tokens.

A sequence pays for a verification step in advance, out of its credit, as if all its drafts were
rejected. Each accepted one earns a step back. Without credit its steps are plain, which keeps the
loss small, whatever the text.
"""

from trtgen.core.sequence import Sequence
from trtgen.executor.protocol import Executor
from trtgen.kernels.attention.tiles import MAX_CHUNKS
from trtgen.speculative.proposer import Proposer

MOST_CREDIT = 8.0  # in plain steps
ALLOWANCE = 0.02  # for each plain step, so that speculation is tried again now and then
HOST_SECONDS = 100e-6  # the device idles while the host reads one step's tokens and sends the next


class Speculation:
    def __init__(self, executor: Executor, proposer: Proposer) -> None:
        self._executor, self.proposer = executor, proposer

    def wanted(self, decoding: list[Sequence], has_prompts: bool) -> dict[Sequence, int]:
        """How many drafts would pay for which sequences, if the next step had them.

        They leave half of the step's chunks and rows to prompts, if there are any.
        """
        limits, shares = self._executor.limits, 2 if has_prompts else 1
        if not 0 < len(decoding) <= MAX_CHUNKS // shares:
            return {}
        most = min(self.proposer.count, limits.max_rows // shares // len(decoding) - 1)
        counts = {}
        for sequence in decoding:
            valid = limits.max_context if sequence.long else limits.stable_length
            end = min(len(sequence.prompt) + sequence.limit - 1, valid)
            count = int(min(most, end - len(sequence.tokens) - sequence.pending))
            if count > 0 and sequence.credit >= 0 and self.proposer.is_promising(sequence):
                counts[sequence] = count
        return counts if counts and self._price(decoding, counts) < max(counts.values()) else {}

    def drafts(
        self, decoding: list[Sequence], counts: dict[Sequence, int]
    ) -> dict[Sequence, list[int]]:
        """For a step that is about to be submitted."""
        price = self._price(decoding, counts) if counts else 0
        for sequence in decoding:
            _earn(sequence, -price if sequence in counts else ALLOWANCE)
        if not counts:
            return {}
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

    def _price(self, decoding: list[Sequence], counts: dict[Sequence, int]) -> float:
        """Each one's share of the tokens that plain steps would give in the extra time."""
        seconds, plain = self._executor.seconds, len(decoding)
        proposing = self.proposer.seconds(len(counts), max(counts.values()))
        verifying = seconds(plain + sum(counts.values())) + proposing + HOST_SECONDS
        return (verifying / seconds(plain) - 1) * plain / len(counts)


def _earn(sequence: Sequence, steps: float) -> None:
    sequence.credit = min(sequence.credit + steps, MOST_CREDIT)
