"""One step, while the scheduler fills it and until its samples are collected."""

from dataclasses import dataclass, field

from trtgen.core.sequence import Sequence
from trtgen.kernels.sampling.sampler import Masks, scorer
from trtgen.kernels.span import Span
from trtgen.step.batch import Batch
from trtgen.structured.guide import compute_ahead


@dataclass(slots=True)
class Step:
    batch: Batch = field(default_factory=Batch)
    sequences: list[Sequence] = field(default_factory=list)  # one for each span
    tokens: int = 0
    pairs: int = 0  # of a prompt's token and a position before its chunk
    seconds: float = 0  # an estimate
    failures: tuple[tuple[int, int], ...] = ()  # samples without a mask, and what replaces each

    def add(self, s: Sequence, tokens: list[int], samples: int) -> None:
        """From here on, the sequence counts these tokens as computed."""
        span = Span(tokens, s.computed, s.block_table, samples, s.slot, s.sampler, s.long_rope)
        span.hybrid_table = s.hybrid_table
        self.batch.spans.append(span)
        self.sequences.append(s)
        self.tokens += (count := len(tokens))
        s.computed += count
        if samples:
            s.pending += 1
            self._steer(s, span)

    def add_decoding(self, sequences: list[Sequence]) -> None:
        """As `add` with the latest token of each. Most of the host's time for a token is here."""
        spans = self.batch.spans
        for s in sequences:
            latest = s.in_slot if s.pending else s.tokens[-1:]
            span = Span(latest, s.computed, s.block_table, 1, s.slot, s.sampler, s.long_rope)
            span.hybrid_table = s.hybrid_table
            spans.append(span)
            s.computed += 1
            s.pending += 1
            if s.needs_penalties or s.guide:
                self._steer(s, span)
        self.sequences += sequences
        self.tokens += len(sequences)

    def _steer(self, s: Sequence, span: Span) -> None:
        if s.needs_penalties:
            self.batch.penalties[s.slot], s.needs_penalties = s.penalties(), False
        if s.guide:
            span.masked = self.batch.masked = True

    def add_scored(self, s: Sequence, count: int) -> None:
        """A chunk of a prompt, each of whose tokens has a next one to score."""
        start, end = s.computed, s.computed + count
        self.add(s, s.tokens[start:end], 0)
        span = self.batch.spans[-1]
        span.num_samples, span.targets = count, s.tokens[start + 1 : end + 1]
        span.sampler = scorer(s.params.prompt_logprobs)

    def masks(self) -> Masks:
        """The sequences must have the samples of all earlier steps."""
        guided, masks, end = {}, {}, 0
        for s, span in zip(self.sequences, self.batch.spans, strict=True):
            end += span.num_samples
            if span.masked and s.guide and not s.finished:
                s.guide.follow(s.tokens, len(s.prompt))
                drafts = span.tokens[1:] if span.num_samples > 1 else ()
                guided[s.guide] = end - span.num_samples, drafts
        compute_ahead(guided)
        for guide, (first, drafts) in guided.items():
            for row, mask in enumerate(guide.masks(drafts), first):
                if isinstance(mask, int):
                    self.failures += ((row, mask),)
                else:
                    masks[row] = mask
        return masks
