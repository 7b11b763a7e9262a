"""Steps of every kind over one text, made without a scheduler, for checking and timing plans."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, pairwise

from trtgen.executor.limits import LEAST_CHUNK, Limits, bucket_for
from trtgen.kernels.span import BLOCK_SIZE, MAX_CHUNKS, Span, blocks_for, own_blocks, state_table

STEPS = 4  # of a lone sequence

Steps = Iterator[list[Span]]


def known_text(tokens: Sequence[int], limits: Limits, spared: int = 0) -> "KnownText":
    return (RecurrentText if limits.recurrent else KnownText)(tokens, limits, spared)


class KnownText:
    """`reading` fills the KV cache. The other steps then compute positions again, in its blocks.

    The recent blocks are a ring, so those steps stay in the part of the text that it still holds.
    They also keep off the `spared` last tokens, if there are others.
    """

    def __init__(self, tokens: Sequence[int], limits: Limits, spared: int) -> None:
        self._tokens, self._limits, self._table = tokens, limits, own_blocks(len(tokens))
        ring = limits.num_hybrid_blocks or len(self._table)
        self._ring = array("i", [index % ring for index in self._table])
        lost = len(self._table) - ring
        first = lost * BLOCK_SIZE + limits.window - 1 if lost > 0 else 0
        self._chunked = self._decoded = _without(range(first, len(tokens)), spared)
        self._most_spans = limits.max_rows
        self._longest_read = LEAST_CHUNK if lost > 0 else len(tokens)

    def reading(self) -> Steps:
        """For the logits at every position: chunks that cross the blocks' edges, and decoding."""
        length, size = len(self._tokens), min(self._limits.max_rows - 3, self._longest_read)
        chunked = max(0, length - STEPS)
        for start, end in pairwise([*range(0, chunked, max(1, size)), *range(chunked, length + 1)]):
            yield [self._span(start, end - start, end - start)]

    def alone(self) -> Steps:
        for span in self._singles(STEPS):
            yield from self._prepared([span])

    def decoding(self, rows: int) -> Steps:
        return self._prepared(self._singles(rows))

    def mixed(self, size: int) -> Steps:
        """The last step has `size` tokens: chunks from all over the text, and a few single ones."""
        positions, rows, spans = self._chunked, self._limits.max_rows, list[Span]()
        left, most = size - min(3, size // 4), min(MAX_CHUNKS, rows // 2, self._most_spans - 1)
        longest = max(-(-left // MAX_CHUNKS), left // 2 + 1)
        while left > 1 and len(spans) < most:
            count = min(left, longest, len(positions))
            start = positions.start + (len(positions) - count) // (len(spans) + 1)
            spans.append(self._filler(left, most - len(spans)) or self._span(start, count, 1))
            left -= len(spans[-1].tokens)
        singles = min(size - sum(len(span.tokens) for span in spans), self._most_spans - len(spans))
        more = (rows - len(spans) - singles) // len(spans)
        for span in spans:
            span.num_samples += min(len(span.tokens) - 1, STEPS, more) if span.num_samples else 0
        return self._prepared(spans + self._singles(singles))

    def _singles(self, count: int) -> list[Span]:
        last, reach = self._decoded[-1], len(self._decoded) - 1
        return [self._span(last - n * reach // count, 1, 1) for n in range(count)]

    def _span(self, start: int, count: int, samples: int) -> Span:
        tokens = self._tokens[start : start + count]
        return Span(tokens, start, self._table, samples, hybrid_table=self._ring)

    def _filler(self, tokens: int, spans: int) -> Span | None:
        """A span without samples, if so many `spans` of the text cannot have so many `tokens`."""
        return None

    def _prepared(self, spans: list[Span]) -> Steps:
        """This step, after any that it needs."""
        yield spans


class RecurrentText(KnownText):
    """A state cannot go back. So each span gets its own, which an earlier step brings to its start.

    That step begins at the text's start, or at a snapshot near its end that `reading` has left.
    """

    def __init__(self, tokens: Sequence[int], limits: Limits, spared: int) -> None:
        super().__init__(tokens, limits, spared)
        blocks = max(0, len(tokens) - BLOCK_SIZE // 2) // BLOCK_SIZE
        self._base, self._snapshot = blocks * BLOCK_SIZE, self._ring[blocks - 1]
        self._chunked = _without(range(len(tokens))[: limits.max_tokens], spared)
        self._decoded = _without(range(self._base, len(tokens))[:BLOCK_SIZE], spared)
        self._states = [
            state for state in range(limits.num_hybrid_blocks) if state != self._snapshot
        ]
        self._most_spans = min(limits.max_rows, len(self._states))
        self._longest_read = (limits.num_hybrid_blocks - 2) * BLOCK_SIZE

    def decoding(self, rows: int) -> Steps:
        """If too few sequences can run for this bucket, only chunks reach its plans."""
        if bucket_for(count := min(rows, self._most_spans), self._limits.row_buckets) == rows:
            return super().decoding(count)
        count, length = min(count, MAX_CHUNKS), len(self._chunked)
        sizes = (min((rows + n) // count, length) for n in range(count))
        starts = ((size, (length - size) // (n + 1)) for n, size in enumerate(sizes))
        return self._prepared([self._span(start, size, size) for size, start in starts])

    def _filler(self, tokens: int, spans: int) -> Span | None:
        if spans == 1 or tokens <= spans * len(self._chunked):
            return None
        count = min(tokens - len(self._chunked), self._limits.max_context)
        return Span(list(islice(cycle(self._tokens), count)), 0, own_blocks(count))

    def _prepared(self, spans: list[Span]) -> Steps:
        owned, spare = self._states[: len(spans)], self._states[len(spans) :]
        leads: list[Span] = []
        for span, state in zip(spans, owned, strict=True):
            count, last = len(span.tokens), state
            if span.start and count > 1 and blocks_for(span.start) < blocks_for(span.start + count):
                if spare:
                    last = spare.pop()
                else:  # from the start, one state is enough
                    span.tokens, span.start = self._tokens[:count], 0
            start, origin = span.start, self._base if span.start >= self._base else 0
            states = {origin: self._snapshot} | ({start: state} if start > origin else {})
            if start > origin:
                size = sum(len(lead.tokens) for lead in leads) + start - origin
                if size > self._limits.max_tokens or len(leads) == MAX_CHUNKS:
                    yield leads
                    leads = []
                leads.append(lead := self._span(origin, start - origin, 0))
                lead.hybrid_table = state_table(len(self._table), states)
            span.hybrid_table = state_table(len(span.block_table), states | {start + count: last})
        yield from filter(None, (leads, spans))


def _without(positions: range, last: int) -> range:
    return positions[: max(0, len(positions) - last)] or positions
