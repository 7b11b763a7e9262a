"""The shapes that an export runs in, and how a batch is cut into passes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from trtgen.executor.limits import BUCKETS, Limits
from trtgen.exports.signature import Shape
from trtgen.kernels.span import Span

FIRST_WINDOW = 256
BATCHES = (1, 4, 8, 16, 24, 32, 48, 64, 128, 256, 512)
STEP_TOKENS = 256  # Passes run one after another, so a longer step would gain nothing.


class Mode(NamedTuple):
    """A way to run an export."""

    exact: bool = False  # The past has its exact length. Otherwise it is padded and masked.
    # Where a prompt chunk may start. "first" means only on the shortest past.
    chunks: Literal["anywhere", "first", "never"] = "anywhere"
    masks_past: bool = True  # The attention mask covers the past, and not only the new tokens.
    min_past: int = 0  # This is 1 for an export whose past cannot be empty.

    def exact_shape(self, past: int, tokens: int = 1) -> Shape:
        return Shape(1, tokens, past + tokens, self.masks_past)


PADDED = Mode()
MODES = (  # The fastest comes first.
    PADDED,
    *(Mode(True, "anywhere", masks_past) for masks_past in (True, False)),
    *(Mode(True, "first", masks_past) for masks_past in (True, False)),
    *(Mode(True, "never", masks_past) for masks_past in (True, False)),
    Mode(True, "anywhere", masks_past=False, min_past=1),
    Mode(True, "never", masks_past=False, min_past=1),
)


class Row(NamedTuple):
    """A span, or a part of one, in a pass."""

    span: Span
    first: int  # The index of its first token within the span.
    length: int
    first_logits_row: int  # The step's row of logits for its first sample.
    num_samples: int
    num_filled: int  # This many positions of the past come from the KV cache. The rest are zeros.

    @property
    def start(self) -> int:
        return self.span.start + self.first

    @property
    def tokens(self) -> Sequence[int]:
        return self.span.tokens[self.first : self.first + self.length]


Passes = Iterator[tuple[Shape, list[Row]]]


class Probe(NamedTuple):
    """Shapes for probe.py: all spans run in one pass of `shape`, perhaps with less past filled."""

    shape: Shape
    num_filled: int | None = None


@dataclass
class Shapes:
    """The shapes of an export with a padded past, of which a few serve every length."""

    max_batch: int
    max_context: int
    chunk: int  # Prompts run in chunks of this one size.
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
        """Return the shapes that a GPU captures, with the most needed first."""
        return self.all

    def passes(self, spans: Sequence[Span]) -> Passes:
        """Cut a step into passes. Chunks come first, as single tokens may read their blocks."""
        batched: list[Row] = []
        logits_row = 0
        for span in spans:
            if len(span.tokens) == 1 or self.probe:
                batched.append(self._row(span, 0, len(span.tokens), logits_row))
            else:
                yield from self._chunks(span, logits_row)
            logits_row += span.num_samples
        for first in range(0, len(batched), self.max_batch):
            rows = batched[first : first + self.max_batch]
            yield self.probe.shape if self.probe else self._fitting(rows), rows

    def _chunks(self, span: Span, logits_row: int, first: int = 0) -> Passes:
        """Cut a span into prompt chunks and single tokens.

        Where no chunk can start, tokens go singly. So a chunk ends where the next can start.
        """
        starts = self.chunk_starts
        while remaining := len(span.tokens) - first:
            position = span.start + first
            count = min(remaining, self.chunk) if position in starts else 1
            if count < remaining:
                count = next((n for n in range(count, 0, -1) if position + n in starts), count)
            rows = [self._row(span, first, count, logits_row)]
            yield self._fitting(rows), rows
            first += count

    def _fitting(self, rows: list[Row]) -> Shape:
        """Return the smallest shape that holds these rows."""
        shapes = self.prefills if rows[0].length > 1 else self.decodes
        past = max(row.start for row in rows)
        return next(shape for shape in shapes if shape.rows >= len(rows) and shape.past >= past)

    def _row(self, span: Span, first: int, count: int, logits_row: int) -> Row:
        """Describe some of a span's tokens as a row of a pass.

        `logits_row` is the step's row of logits for the span's first sample.
        """
        num_unsampled = len(span.tokens) - span.num_samples
        num_filled = span.start + first
        if self.probe and self.probe.num_filled is not None:
            num_filled = self.probe.num_filled
        return Row(
            span=span,
            first=first,
            length=count,
            first_logits_row=logits_row + max(0, first - num_unsampled),
            num_samples=max(0, min(count, first + count - num_unsampled)),
            num_filled=num_filled,
        )

    @cached_property
    def _windows(self) -> list[int]:
        doublings = (FIRST_WINDOW << n for n in range(self.max_context.bit_length()))
        return [*(window for window in doublings if window < self.max_context), self.max_context]


@dataclass
class ExactShapes(Shapes):
    """The shapes of an export whose past has its exact length.

    Each length of the past is a shape, so each sequence has a pass of its own.

    `decodes` and `prefills` hold only the shapes with the shortest and the longest past.
    """

    mode: Mode
    last_start: int  # The latest position at which a chunk can start.
    max_layers: int  # The export has at most this many layers.

    def at(self, past: int, tokens: int = 1) -> Shape:
        return self.mode.exact_shape(past, tokens)

    @cached_property
    def decodes(self) -> list[Shape]:
        return [self.at(self.mode.min_past), self.at(self.max_context - 1)]

    @cached_property
    def prefills(self) -> list[Shape]:
        return [self.at(past, self.chunk) for past in (self.mode.min_past, self.last_start)]

    @cached_property
    def chunk_starts(self) -> Sequence[int]:
        """Return the positions at which a prompt chunk may start.

        Chunks start at few positions, so that a load can capture and check all shapes.
        """
        first = self.mode.min_past
        last = self.last_start
        return sorted({first, *range(self.chunk, last, self.chunk), last})

    @property
    def prepared(self) -> list[Shape]:
        chunks = (self.at(past, self.chunk) for past in self.chunk_starts)
        singles = map(self.at, range(self.mode.min_past, self.max_context))
        return list(dict.fromkeys([*chunks, *singles]))

    def passes(self, spans: Sequence[Span]) -> Passes:
        if self.probe:
            yield from super().passes(spans)
            return
        logits_row = 0
        for span in spans:
            lacks_a_past = span.start < self.mode.min_past
            if lacks_a_past:
                yield from self._first_token(self._row(span, 0, 1, logits_row))
            yield from self._chunks(span, logits_row, first=1 if lacks_a_past else 0)
            logits_row += span.num_samples

    def _first_token(self, row: Row) -> Passes:
        """Run a sequence's first token in an export whose past can be neither empty nor hidden.

        Attending to a token and to a copy of it is the same as attending to it alone. So the token
        gets its own keys and values as its past. Each pass makes them right for one more layer.
        """
        for num_filled in (0, *[1] * self.max_layers):
            yield self.at(1), [row._replace(num_filled=num_filled)]

    def _fitting(self, rows: list[Row]) -> Shape:
        return self.at(rows[0].start, self.chunk if rows[0].length > 1 else 1)
