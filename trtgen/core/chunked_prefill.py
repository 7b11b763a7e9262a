"""Chunked prefill: how many prompt tokens fit into a step.

A gap is the inter-token latency of a stream. While a stream runs, prompt chunks may add only the
gap budget to a step's time.
"""

from trtgen.core.sequence import Sequence
from trtgen.core.step import Step
from trtgen.executor.limits import bucket_for
from trtgen.executor.protocol import Executor
from trtgen.kernels.span import MAX_CHUNKS

MIN_PROMPT_TOKENS = 96  # Each step has room for this many prompt tokens, whatever the gap budget.
# For every this many waiting streams, the default gap budget grows by one decoding step.
STREAMS_PER_EXTRA_STEP = 16


class PrefillBudget:
    """The tokens, rows of logits and chunks that are left in a step after its decoding spans."""

    def __init__(
        self, executor: Executor, step: Step, gap_budget: float | None, num_waiting_streams: int
    ) -> None:
        self._executor = executor
        self._limits = executor.limits
        self._step = step
        self._num_rows = step.num_decoding
        self._num_extra_scoring_rows = 0  # Rows past `max_rows`, which only scored chunks may take.
        self._logprobs: int | None = None  # The largest `prompt_logprobs` among the scored chunks.
        self._max_seconds: float | None = None
        self._encodes = False  # The vision encoder has taken some of the time.
        if any(sequence.request.streamed for sequence in step.sequences):
            decoding_seconds = executor.seconds(step.num_decoding)
            if gap_budget is None:
                gap_budget = decoding_seconds * max(1, num_waiting_streams / STREAMS_PER_EXTRA_STEP)
            self._max_seconds = decoding_seconds + gap_budget

    def has_room(self) -> bool:
        """Whether another chunk may fit."""
        step = self._step
        return (
            len(step.sequences) - step.num_decoding < MAX_CHUNKS
            and self._free_rows > 0
            and step.num_tokens < self._max_tokens(start=0)
        )

    def max_chunk(self, sequence: Sequence, scored: bool) -> int:
        """Return the most tokens that the sequence's next chunk may have."""
        batch = self._step.batch
        self._num_extra_scoring_rows = 0
        if scored:
            wanted = sequence.request.params.prompt_logprobs or 0
            self._logprobs = max(self._logprobs or 0, wanted)
            if not (batch.masked or batch.returns_logits):
                self._num_extra_scoring_rows = self._executor.extra_scoring_rows()
        return self._room(sequence, scored, self._max_tokens(sequence.num_computed))

    def max_lone_chunk(self, sequence: Sequence, scored: bool) -> int:
        """Return the most tokens for a chunk that cannot be cut, and so may exceed the gap budget.

        Within a gap budget, the step must have no other prompt work.
        """
        if self._max_seconds is not None and self._has_prompt_work:
            return 0
        return self._room(sequence, scored, self._limits.max_tokens)

    def take_layers(self, num_wanted: int, layer_seconds: float) -> int:
        """Account for as many of the vision encoder's layers as fit, and return their number."""
        if self._max_seconds is None:
            return num_wanted
        step = self._step
        spare = self._max_seconds - self._executor.seconds(step.num_tokens, step.num_pairs)
        least = 0 if self._has_prompt_work else 1
        num_layers = int(min(max(spare / layer_seconds, least), num_wanted))
        self._max_seconds -= num_layers * layer_seconds
        self._encodes |= num_layers > 0
        return num_layers

    def charge(self) -> None:
        """Account for the chunk that was just added to the step."""
        step = self._step
        span = step.batch.spans[-1]
        self._num_rows += max(span.num_samples, 1)
        if span.targets:
            step.batch.scores_in_passes = self._num_rows > self._limits.max_rows
            step.seconds = self._executor.scoring_seconds(self._num_rows, self._logprobs or 0)

    def _room(self, sequence: Sequence, scored: bool, max_tokens: int) -> int:
        num_tokens = max_tokens - self._step.num_tokens
        if scored or sequence.request.returns_logits or self._free_rows < 1:
            return min(num_tokens, self._free_rows)
        return num_tokens

    @property
    def _has_prompt_work(self) -> bool:
        return self._encodes or len(self._step.sequences) > self._step.num_decoding

    @property
    def _free_rows(self) -> int:
        return self._limits.max_rows + self._num_extra_scoring_rows - self._num_rows

    def _max_tokens(self, start: int) -> int:
        """Return the largest bucket within the gap budget, for a chunk that begins at `start`."""
        buckets = self._limits.buckets
        if self._max_seconds is None:
            return buckets[-1]
        num_decoding = self._step.num_decoding
        smallest = bucket_for(min(num_decoding + MIN_PROMPT_TOKENS, buckets[-1]), buckets)
        if self._logprobs is not None:  # A second pass of the LM head must fit the budget.
            smallest = min(smallest, self._limits.max_rows)
        if self._encodes:  # The step makes progress without a chunk.
            smallest = bucket_for(num_decoding, buckets)
        for size in reversed(buckets):
            if size == smallest:
                break
            seconds = self._executor.seconds(size, (size - num_decoding) * start)
            if self._logprobs is not None:  # Each token is priced as a row of logits.
                seconds += self._executor.scoring_seconds(size, self._logprobs)
            if seconds <= self._max_seconds:
                break
        return size
