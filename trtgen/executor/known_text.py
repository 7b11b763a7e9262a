"""Steps of every kind over one known text, made without a scheduler, to check and time plans.

Each method yields lists of spans. The last list is the step that was asked for, and any earlier
ones prepare the caches for it.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, pairwise

from trtgen.executor.kv_cache_size import MIN_CHUNK
from trtgen.executor.limits import Limits, bucket_for
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, Span, blocks_for, own_blocks, state_table

STEPS = 4  # The number of decoding steps that a lone sequence runs.

Steps = Iterator[list[Span]]


def known_text(tokens: Sequence[int], limits: Limits, spared: int = 0) -> "KnownText":
    return (RecurrentText if limits.recurrent else KnownText)(tokens, limits, spared)


class KnownText:
    """Steps over one text, for a model without recurrent layers.

    `reading` fills the KV cache, and the other steps then compute positions again in its blocks.
    Sliding-window blocks are used as a ring, so those steps stay in the part of the text that the
    ring still holds. They also avoid the last `spared` tokens, unless the text has no others.
    """

    def __init__(self, tokens: Sequence[int], limits: Limits, spared: int) -> None:
        self._tokens = tokens
        self._limits = limits
        self._table = own_blocks(len(tokens))
        ring_size = limits.num_hybrid_blocks or len(self._table)
        self._ring = array("i", [index % ring_size for index in self._table])
        num_overwritten = len(self._table) - ring_size
        first = num_overwritten * BLOCK_SIZE + limits.window - 1 if num_overwritten > 0 else 0
        # These are the positions that prompt chunks and that single tokens may compute again.
        self._chunked = self._decoded = _without_last(range(first, len(tokens)), spared)
        self._max_spans = limits.max_rows
        self._longest_read = MIN_CHUNK if num_overwritten > 0 else len(tokens)

    def reading(self) -> Steps:
        """Get the logits at every position, in chunks that cross block edges, then one by one."""
        length = len(self._tokens)
        chunk_size = max(1, min(self._limits.max_rows - 3, self._longest_read))
        chunked = max(0, length - STEPS)
        for start, end in pairwise([*range(0, chunked, chunk_size), *range(chunked, length + 1)]):
            yield [self._span(start, end - start, end - start)]

    def alone(self) -> Steps:
        for span in self._singles(STEPS):
            yield from self._prepared([span])

    def decoding(self, num_rows: int) -> Steps:
        return self._prepared(self._singles(num_rows))

    def verifying(self, num_spans: int, num_drafts: int, proposes: bool = False) -> Steps:
        """Make a step that verifies drafts. All spans have the same tokens, from one block.

        The block has room for a proposal after those tokens.
        """
        count = min(1 + num_drafts, len(self._decoded))
        end = self._decoded.stop - (count if proposes else 0)
        if 0 < end % BLOCK_SIZE < count and end > BLOCK_SIZE:
            end -= end % BLOCK_SIZE
        spans = [self._span(end - count, count, count) for _ in range(num_spans)]
        for index, span in enumerate(spans):
            span.slot = index
            span.proposes = proposes
        return self._prepared(spans[: self._max_spans])

    def mixed(self, size: int) -> Steps:
        """Make a step of `size` tokens: chunks from all over the text, and a few single tokens."""
        spans = self._chunks(size - min(3, size // 4))
        num_chunked = sum(len(span.tokens) for span in spans)
        num_singles = min(size - num_chunked, self._max_spans - len(spans))
        spare_rows_each = (self._limits.max_rows - len(spans) - num_singles) // len(spans)
        for span in spans:
            if span.num_samples:
                span.num_samples += min(len(span.tokens) - 1, STEPS, spare_rows_each)
        return self._prepared(spans + self._singles(num_singles))

    def _chunks(self, num_tokens: int) -> list[Span]:
        positions = self._chunked
        max_chunks = min(MAX_CHUNKS, self._limits.max_rows // 2, self._max_spans - 1)
        longest = max(-(-num_tokens // MAX_CHUNKS), num_tokens // 2 + 1)
        spans: list[Span] = []
        while num_tokens > 1 and len(spans) < max_chunks:
            count = min(num_tokens, longest, len(positions))
            start = positions.start + (len(positions) - count) // (len(spans) + 1)
            filler = self._filler(num_tokens, max_chunks - len(spans))
            spans.append(filler or self._span(start, count, 1))
            num_tokens -= len(spans[-1].tokens)
        return spans

    def _singles(self, count: int) -> list[Span]:
        """Spread this many spans of one token over the text, from its end backwards."""
        last = self._decoded[-1]
        reach = len(self._decoded) - 1
        return [self._span(last - index * reach // count, 1, 1) for index in range(count)]

    def _span(self, start: int, count: int, num_samples: int) -> Span:
        tokens = self._tokens[start : start + count]
        return Span(tokens, start, self._table, num_samples, hybrid_table=self._ring)

    def _filler(self, num_tokens: int, num_spans: int) -> Span | None:
        """Return a span without samples, if the text is too short to fill the remaining spans."""
        return None

    def _prepared(self, spans: list[Span]) -> Steps:
        """Yield this step, after any steps that it needs."""
        yield spans


class RecurrentText(KnownText):
    """Steps over one text, for a model with recurrent layers.

    A recurrent state cannot go back to any position, so each span gets a state of its own.

    An earlier step brings that state to the span's start. That step begins at the start of the
    text, or at a snapshot near its end that `reading` has left.
    """

    def __init__(self, tokens: Sequence[int], limits: Limits, spared: int) -> None:
        super().__init__(tokens, limits, spared)
        num_blocks = max(0, len(tokens) - BLOCK_SIZE // 2) // BLOCK_SIZE
        self._snapshot = self._ring[num_blocks - 1]
        self._snapshot_end = num_blocks * BLOCK_SIZE
        self._chunked = _without_last(range(len(tokens))[: limits.max_tokens], spared)
        self._decoded = _without_last(range(self._snapshot_end, len(tokens))[:BLOCK_SIZE], spared)
        self._free_states = [n for n in range(limits.num_hybrid_blocks) if n != self._snapshot]
        self._max_spans = min(limits.max_rows, len(self._free_states))
        self._longest_read = (limits.num_hybrid_blocks - 2) * BLOCK_SIZE

    def decoding(self, num_rows: int) -> Steps:
        """Make a decoding step. If too few sequences can run, prompt chunks fill its rows."""
        num_spans = min(num_rows, self._max_spans)
        if bucket_for(num_spans, self._limits.row_buckets) == num_rows:
            return super().decoding(num_spans)
        num_spans = min(num_spans, MAX_CHUNKS)
        length = len(self._chunked)
        spans = []
        for index in range(num_spans):
            size = min((num_rows + index) // num_spans, length)
            spans.append(self._span((length - size) // (index + 1), size, size))
        return self._prepared(spans)

    def _filler(self, num_tokens: int, num_spans: int) -> Span | None:
        if num_spans == 1 or num_tokens <= num_spans * len(self._chunked):
            return None
        count = min(num_tokens - len(self._chunked), self._limits.max_context)
        return Span(list(islice(cycle(self._tokens), count)), 0, own_blocks(count))

    def _prepared(self, spans: list[Span]) -> Steps:
        spare_states = self._free_states[len(spans) :]
        leads: list[Span] = []  # Each brings one span's state to that span's start.
        for span, state in zip(spans, self._free_states, strict=False):
            final_state = self._final_state(span, state, spare_states)
            origin = self._snapshot_end if span.start >= self._snapshot_end else 0
            states = {origin: self._snapshot}
            if span.start > origin:
                states[span.start] = state
                lead = self._span(origin, span.start - origin, 0)
                lead.hybrid_table = state_table(len(self._table), states)
                if not self._fit_one_step([*leads, lead]):
                    yield leads
                    leads = []
                leads.append(lead)
            states[span.start + len(span.tokens)] = final_state
            span.hybrid_table = state_table(len(span.block_table), states)
        if leads:
            yield leads
        yield spans

    def _final_state(self, span: Span, state: int, spare_states: list[int]) -> int:
        """Choose the state in which a span ends.

        A chunk that enters a new block needs a second state. Without one, it is moved to 0.
        """
        count = len(span.tokens)
        if span.start and count > 1 and blocks_for(span.start) < blocks_for(span.start + count):
            if spare_states:
                return spare_states.pop()
            span.tokens = self._tokens[:count]
            span.start = 0
        return state

    def _fit_one_step(self, spans: list[Span]) -> bool:
        num_tokens = sum(len(span.tokens) for span in spans)
        return num_tokens <= self._limits.max_tokens and len(spans) <= MAX_CHUNKS


def _without_last(positions: range, count: int) -> range:
    return positions[: max(0, len(positions) - count)] or positions
