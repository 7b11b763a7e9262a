"""One step, while the scheduler fills it and until its samples are collected."""

from dataclasses import dataclass, field

from trtgen.core.sequence import Sequence
from trtgen.executor.protocol import Batch
from trtgen.kernels.span import Span


@dataclass(slots=True)
class Step:
    batch: Batch = field(default_factory=Batch)
    sequences: list[Sequence] = field(default_factory=list)  # one for each span
    tokens: int = 0
    pairs: int = 0  # of a prompt's token and a position before its chunk
    seconds: float = 0  # an estimate

    def add(self, s: Sequence, tokens: list[int], samples: int) -> None:
        """From here on, the sequence counts these tokens as computed."""
        span = Span(tokens, s.computed, s.block_table, samples, s.slot, s.sampler, s.long)
        self.batch.spans.append(span)
        self.sequences.append(s)
        self.tokens += (count := len(tokens))
        s.computed += count
        if samples:
            s.pending += 1
            if s.needs_adjustments:
                self.batch.adjustments[s.slot], s.needs_adjustments = s.adjustments(), False
