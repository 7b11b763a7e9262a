"""The fixed shapes that an export is driven in, and how a batch is cut into passes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trtgen.executor.limits import BUCKETS, Limits
from trtgen.exports.signature import Shape
from trtgen.kernels.span import Span

FIRST_WINDOW = 256
BATCHES = (1, 4, 8, 16, 24, 32, 48, 64, 128, 256, 512)
STEP_TOKENS = 256  # passes run one after another, so a longer step would gain nothing


class Row(NamedTuple):
    """A span, or a part of one, in a pass."""

    span: Span
    first: int  # its first token in the span
    length: int
    logits: int  # the step's row of logits for its first token that is sampled after
    samples: int
    filled: int  # the columns of the past that come from the KV cache. The rest are zeros.

    @property
    def start(self) -> int:
        return self.span.start + self.first

    @property
    def tokens(self) -> Sequence[int]:
        return self.span.tokens[self.first : self.first + self.length]


class Probe(NamedTuple):
    """Makes all spans run as one pass of `shape`, with so many columns filled, if that is given."""

    shape: Shape
    filled: int | None = None


@dataclass
class Shapes:
    max_batch: int
    max_context: int
    chunk: int  # prompts come in chunks of this one size
    probe: Probe | None = None

    @property
    def limits(self) -> Limits:
        most = max(STEP_TOKENS, 2 * self.max_batch)
        return Limits(
            self.max_context, self.max_batch, sizes=tuple(n for n in BUCKETS if n <= most)
        )

    @cached_property
    def decodes(self) -> list[Shape]:
        batches = [*(rows for rows in BATCHES if rows < self.max_batch), self.max_batch]
        return [Shape(rows, 1, window) for rows in batches for window in self._windows]

    @cached_property
    def prefills(self) -> list[Shape]:
        return [Shape(1, self.chunk, window) for window in self._windows]

    @property
    def all(self) -> list[Shape]:
        return list(dict.fromkeys(self.decodes + self.prefills))

    def passes(self, spans: Sequence[Span]) -> Iterator[tuple[Shape, list[Row]]]:
        """The chunks first, as single tokens may read their blocks."""
        together, logits = [], 0
        for span in spans:
            if len(span.tokens) == 1 or self.probe:
                together.append(self._row(span, 0, len(span.tokens), logits))
            else:
                yield from self._chunks(span, logits)
            logits += span.samples
        for first in range(0, len(together), self.max_batch):
            rows = together[first : first + self.max_batch]
            yield self.probe.shape if self.probe else _fitting(self.decodes, rows), rows

    def _chunks(self, span: Span, logits: int) -> Iterator[tuple[Shape, list[Row]]]:
        """A chunk cannot start past the end of the longest past. From there, tokens go singly."""
        first, last_start = 0, self.prefills[-1].past - span.start
        while left := len(span.tokens) - first:
            count = min(left, self.chunk) if first <= last_start else 1
            if first < last_start < first + count < len(span.tokens):
                count = last_start - first
            rows = [self._row(span, first, count, logits)]
            yield _fitting(self.prefills if count > 1 else self.decodes, rows), rows
            first += count

    def _row(self, span: Span, first: int, count: int, logits: int) -> Row:
        unsampled, filled = len(span.tokens) - span.samples, self.probe and self.probe.filled
        samples = max(0, min(count, first + count - unsampled))
        filled = span.start + first if filled is None else filled
        return Row(span, first, count, logits + max(0, first - unsampled), samples, filled)

    @cached_property
    def _windows(self) -> list[int]:
        doublings = (FIRST_WINDOW << n for n in range(self.max_context.bit_length()))
        return [*(window for window in doublings if window < self.max_context), self.max_context]


def _fitting(shapes: list[Shape], rows: list[Row]) -> Shape:
    past = max(row.start for row in rows)
    return next(shape for shape in shapes if shape.rows >= len(rows) and shape.past >= past)
