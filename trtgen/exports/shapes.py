"""The shapes that an export is driven in, and how a batch is cut into passes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from trtgen.executor.limits import BUCKETS, Limits
from trtgen.exports.signature import Shape
from trtgen.kernels.span import Span

FIRST_WINDOW = 256
BATCHES = (1, 4, 8, 16, 24, 32, 48, 64, 128, 256, 512)
STEP_TOKENS = 256  # passes run one after another, so a longer step would gain nothing


class Mode(NamedTuple):
    """A way to drive an export."""

    exact: bool = False  # the past has its exact length. Or else it is padded, and masked.
    chunks: Literal["anywhere", "first", "never"] = "anywhere"  # "first": on the shortest past
    masks_past: bool = True
    least_past: int = 0

    def exact_shape(self, past: int, tokens: int = 1) -> Shape:
        return Shape(1, tokens, past + tokens, self.masks_past)


PADDED = Mode()
MODES = (  # the fastest first
    PADDED,
    *(Mode(True, "anywhere", masks_past) for masks_past in (True, False)),
    *(Mode(True, "first", masks_past) for masks_past in (True, False)),
    *(Mode(True, "never", masks_past) for masks_past in (True, False)),
    Mode(True, "anywhere", masks_past=False, least_past=1),
    Mode(True, "never", masks_past=False, least_past=1),
)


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
    """With a padded past, a few shapes serve every length."""

    max_batch: int
    max_context: int
    chunk: int  # prompts come in chunks of this one size
    probe: Probe | None = field(default=None, kw_only=True)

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

    @cached_property
    def chunk_starts(self) -> Sequence[int]:
        return range(self.prefills[-1].past + 1)

    @property
    def all(self) -> list[Shape]:
        return list(dict.fromkeys(self.decodes + self.prefills))

    @property
    def prepared(self) -> list[Shape]:
        """Those that a GPU captures, the most needed first."""
        return self.all

    def passes(self, spans: Sequence[Span]) -> Iterator[tuple[Shape, list[Row]]]:
        """The chunks first, as single tokens may read their blocks."""
        together, logits = [], 0
        for span in spans:
            if len(span.tokens) == 1 or self.probe:
                together.append(self._row(span, 0, len(span.tokens), logits))
            else:
                yield from self._chunks(span, logits)
            logits += span.num_samples
        for first in range(0, len(together), self.max_batch):
            rows = together[first : first + self.max_batch]
            yield self.probe.shape if self.probe else self._fitting(rows), rows

    def _chunks(self, span: Span, logits: int, first: int = 0) -> Iterator[tuple[Shape, list[Row]]]:
        """Where no chunk can start, tokens go singly. So a chunk ends where the next can start."""
        starts = self.chunk_starts
        while left := len(span.tokens) - first:
            at = span.start + first
            if (count := min(left, self.chunk) if at in starts else 1) < left:
                count = next((n for n in range(count, 0, -1) if at + n in starts), count)
            rows = [self._row(span, first, count, logits)]
            yield self._fitting(rows), rows
            first += count

    def _fitting(self, rows: list[Row]) -> Shape:
        shapes = self.prefills if rows[0].length > 1 else self.decodes
        past = max(row.start for row in rows)
        return next(shape for shape in shapes if shape.rows >= len(rows) and shape.past >= past)

    def _row(self, span: Span, first: int, count: int, logits: int) -> Row:
        unsampled, filled = len(span.tokens) - span.num_samples, self.probe and self.probe.filled
        samples = max(0, min(count, first + count - unsampled))
        filled = span.start + first if filled is None else filled
        return Row(span, first, count, logits + max(0, first - unsampled), samples, filled)

    @cached_property
    def _windows(self) -> list[int]:
        doublings = (FIRST_WINDOW << n for n in range(self.max_context.bit_length()))
        return [*(window for window in doublings if window < self.max_context), self.max_context]


@dataclass
class ExactShapes(Shapes):
    """Each length of the past is a shape, so each sequence has a pass of its own.

    Of the shapes, `decodes` and `prefills` hold only the shortest and the longest.
    """

    mode: Mode
    last_start: int  # of a chunk
    layers: int  # at least as many as the export has

    def at(self, past: int, tokens: int = 1) -> Shape:
        return self.mode.exact_shape(past, tokens)

    @cached_property
    def decodes(self) -> list[Shape]:
        return [self.at(self.mode.least_past), self.at(self.max_context - 1)]

    @cached_property
    def prefills(self) -> list[Shape]:
        return [self.at(past, self.chunk) for past in (self.mode.least_past, self.last_start)]

    @cached_property
    def chunk_starts(self) -> Sequence[int]:
        """Few, so that a load can capture and check all shapes."""
        first, last = self.mode.least_past, self.last_start
        return sorted({first, *range(self.chunk, last, self.chunk), last})

    @property
    def prepared(self) -> list[Shape]:
        chunks = (self.at(past, self.chunk) for past in self.chunk_starts)
        singles = map(self.at, range(self.mode.least_past, self.max_context))
        return list(dict.fromkeys([*chunks, *singles]))

    def passes(self, spans: Sequence[Span]) -> Iterator[tuple[Shape, list[Row]]]:
        if self.probe:
            yield from super().passes(spans)
            return
        logits = 0
        for span in spans:
            if lacks_a_past := span.start < self.mode.least_past:
                yield from self._first_token(self._row(span, 0, 1, logits))
            yield from self._chunks(span, logits, first=int(lacks_a_past))
            logits += span.num_samples

    def _first_token(self, row: Row) -> Iterator[tuple[Shape, list[Row]]]:
        """For an export whose past can be neither empty nor hidden.

        Attending to a token and to a copy of it is the same as attending to it alone. So the token
        gets its own column as its past. Each pass makes that column right for one more layer.
        """
        for filled in (0, *[1] * self.layers):
            yield self.at(1), [row._replace(filled=filled)]

    def _fitting(self, rows: list[Row]) -> Shape:
        return self.at(rows[0].start, self.chunk if rows[0].length > 1 else 1)
