"""One step, while the scheduler fills it and until its samples are collected."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trtgen.core.sequence import Sequence
from trtgen.kernels.sampling.sampler import Mask, Masks, scorer
from trtgen.kernels.span import Span
from trtgen.step.batch import Batch
from trtgen.structured.guide import Guide, allows, compute_ahead


@dataclass(slots=True)
class Step:
    """A batch, with the sequence that each of its spans belongs to.

    Adding a span also advances its sequence, which from then on counts the span as computed.
    """

    batch: Batch = field(default_factory=Batch)
    sequences: list[Sequence] = field(default_factory=list)  # One for each span.
    num_decoding: int = 0  # These spans come first, and the prompt chunks follow.
    num_tokens: int = 0  # This leaves out the draft tokens.
    # Attention's extra work for prompt chunks: each chunk's tokens times the positions before it.
    num_pairs: int = 0
    seconds: float = 0  # An estimate of the step's time on the device.
    # The rows whose mask could not be made, each with the error that replaces its sample.
    failures: tuple[tuple[int, int], ...] = ()

    def add_decoding(self, sequences: list[Sequence]) -> None:
        """Add each sequence's latest token. Much of the host's time for a token is spent here."""
        spans = self.batch.spans
        for sequence in sequences:
            blocks = sequence.blocks
            tokens = sequence.in_slot if sequence.num_pending else sequence.tokens[-1:]
            start = sequence.num_computed + sequence.num_unverified
            # Keyword arguments would cost time for each token.
            span = Span(
                tokens,
                start,
                blocks.table,
                1,
                sequence.slot,
                sequence.sampler,
                blocks.long_rope,
                blocks.hybrid_table,
                sequence.rope_offset,
            )
            spans.append(span)
            sequence.num_computed += 1
            sequence.num_pending += 1
            if sequence.guide:
                self.mask_if_needed(sequence, span, span.start + 1)
        self.sequences += sequences
        self.num_decoding = self.num_tokens = len(sequences)

    def add_chunk(self, sequence: Sequence, end: int, scored: bool) -> None:
        """Add the sequence's prompt up to `end`. The prompt's last chunk samples a token."""
        start = sequence.num_computed
        span = Span(
            tokens=sequence.tokens[start:end],
            start=start,
            block_table=sequence.blocks.table,
            slot=sequence.slot,
            sampler=sequence.sampler,
            long_rope=sequence.blocks.long_rope,
            hybrid_table=sequence.blocks.hybrid_table,
        )
        if end < len(sequence.tokens):
            span.next_token = sequence.tokens[end]
        if scored:
            span.num_samples = end - start
            span.targets = sequence.tokens[start + 1 : end + 1]
            span.sampler = scorer(sequence.request.params.prompt_logprobs)
        elif sequence.request.returns_logits:
            span.num_samples = end - start
            self.batch.returns_logits = self.batch.borrows_logits = True
        elif end == len(sequence.tokens):
            self._start_sampling(sequence, span)
        self.batch.spans.append(span)
        self.sequences.append(sequence)
        self.num_tokens += end - start
        self.num_pairs += (end - start) * start
        sequence.num_computed = end

    def mask_if_needed(self, sequence: Sequence, span: Span, position: int) -> None:
        """Mark the span as masked if its sequence's grammar constrains any of its samples.

        `position` is the latest one in the sequence that a sample of the span can get.
        """
        if sequence.guide and sequence.guide.needs_mask(position - len(sequence.request.prompt)):
            span.masked = self.batch.masked = True

    def masks(self, drafts_of: Callable[[int], list[int]]) -> Masks:
        """Compute the step's grammar masks, once all earlier steps have been collected.

        `drafts_of` gives the drafts that a slot holds.
        """
        guided: dict[Guide, tuple[Sequence, Span, int]] = {}
        row = 0
        for sequence, span in zip(self.sequences, self.batch.spans, strict=True):
            if span.masked and sequence.guide and not sequence.finished:
                sequence.guide.follow(sequence.tokens, len(sequence.request.prompt))
                guided[sequence.guide] = sequence, span, row
            row += span.num_samples
        compute_ahead(guided)

        masks: dict[int, Mask] = {}
        for guide, (sequence, span, first_row) in guided.items():
            num_drafts = span.num_samples - 1
            drafts = drafts_of(span.slot)[:num_drafts] if num_drafts else []
            for index, mask in enumerate(guide.masks(drafts)):
                if isinstance(mask, int):
                    self.failures += ((first_row + index, mask),)
                    break
                masks[first_row + index] = mask
                if index == len(drafts) or drafts[index] in sequence.request.params.stop_token_ids:
                    break
                if not allows(mask, drafts[index]):  # The later rows will be rejected.
                    break
        return masks

    def _start_sampling(self, sequence: Sequence, span: Span) -> None:
        span.num_samples = 1
        sequence.num_pending += 1
        sequence.is_prefilling = False
        if sequence.sampler.has_penalties:
            penalties = sequence.sampler.penalties(sequence.request.prompt, sequence.output_tokens)
            self.batch.penalties[sequence.slot] = penalties
        self.mask_if_needed(sequence, span, len(sequence.tokens))
