"""The CUDA executor. The host sends a message and launches a graph, and later reads the tokens."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from cuda.bindings import driver as cu

from trtgen.config import Wait
from trtgen.engine.compiler import Recipe
from trtgen.errors import TrtgenError
from trtgen.executor.cuda import inbox
from trtgen.executor.cuda.capture import capture
from trtgen.executor.cuda.driver import Gpu, OutOfMemory, call, quickly
from trtgen.executor.cuda.inbox import Inbox, Message
from trtgen.executor.cuda.programs import Programs
from trtgen.executor.cuda.sampler import CudaSampler, Expected, sampler_sections
from trtgen.executor.devices import MIN_CAPABILITY
from trtgen.executor.known_text import known_text
from trtgen.executor.limits import Limits, bucket_for
from trtgen.executor.protocol import DrafterInfo, Model
from trtgen.kernels.sampling.layout import sampling_source
from trtgen.kernels.sampling.sampler import Masks, scorer
from trtgen.kernels.span import Span, flatten, own_blocks
from trtgen.reporting import traced
from trtgen.sampling_params import MAX_LOGPROBS
from trtgen.step.batch import Batch, StepOutput

TIMED_CONTEXT = 256
MOST_RESULTS = 2**17  # in the ring. At 256 rows that is a tenth of a second of the quickest steps.
WIDE_STEPS = 16  # in flight. Their results have places of their own, behind those.


def step_recipes(vocabulary: int) -> dict[str, Recipe]:
    """The kernels that the executor needs among a model's programs."""
    return {"fetch": inbox.SOURCE, "sample": sampling_source(vocabulary)}


class CudaModel(Model, Protocol):
    """Its methods are called with the GPU's context current, except `check`."""

    programs: Programs
    sections: dict[str, int]  # of its messages
    attention_share: float  # what a pair of a query and a key costs, in tokens

    def capture(self, limits: Limits, inbox: Inbox, sampler: CudaSampler) -> None:
        """Make the KV cache, and the graphs of all steps."""

    def launch(self, spans: Sequence[Span], sampling: Message) -> None:
        """Send messages and launch graphs, the last of which samples."""


@runtime_checkable
class RepeatsHead(Protocol):
    """A model that takes wide batches. Its `launch` samples only their first `max_rows` rows."""

    def repeat_head(self, rows: list[int], sampling: Message) -> None:
        """Sample after more of the last step's tokens, which `rows` lists."""


class InFlight(NamedTuple):
    place: int  # in the rings
    expected: Expected
    sent: int  # the inbox's count after its messages


class CudaExecutor:
    limits: Limits
    drafter: DrafterInfo | None = None

    def __init__(self, load: Callable[[Gpu], CudaModel], ordinal: int, wait: Wait) -> None:
        self.device, self.gpu = f"cuda:{ordinal}", Gpu(ordinal)
        self._in_flight: deque[InFlight] = deque()
        self._submitted = 0
        self._postponed: Message = {}  # the sampler's rows of a masked batch
        try:
            if (capability := self.gpu.target.capability) < MIN_CAPABILITY:
                raise TrtgenError(
                    f"The {self.gpu.target.name} has compute capability {capability / 10}, "
                    f'and trtgen needs {MIN_CAPABILITY / 10}. Use a newer GPU, or device="cpu".'
                )
            with self._allocating():
                self.model = model = load(gpu := self.gpu)
                self.vocabulary, self.limits = vocabulary, limits = model.vocabulary, model.limits
                self.depth = min(1024, MOST_RESULTS // limits.max_rows)
                self._repeat_head = model.repeat_head if isinstance(model, RepeatsHead) else None
                passes = -(-limits.max_tokens // limits.max_rows)  # each fills a place
                places = self.depth + WIDE_STEPS * passes
                self._wide_places = cycle(range(self.depth, places, passes))
                modules = model.programs.modules
                sections = model.sections | sampler_sections(vocabulary, limits)
                self._inbox = Inbox(gpu, modules["fetch"], sections, limits.max_batch)
                self._sampler = CudaSampler(
                    gpu, modules["sample"], self._inbox, vocabulary, limits, places
                )
                self._events = [gpu.event(blocking=wait == "sleep") for _ in range(places)]
        except BaseException:
            self.close()
            raise

    def free_bytes(self) -> int:
        with self.gpu:
            return self.gpu.free_bytes()

    @traced("warm-up")
    def start(self, limits: Limits) -> None:
        """After this nothing is allocated, compiled, rebound or reshaped."""
        self.limits = limits
        with self._allocating():
            self.model.capture(limits, self._inbox, self._sampler)
            self._adjust = capture(self.gpu, self._sampler.adjust)
            self._masked_samplers = {
                rows: capture(self.gpu, partial(self._sampler.sample_masked, rows))
                for rows in limits.row_buckets
            }
            self._inbox.reset()  # those runs have fetched empty messages
            self.gpu.restore_fast_launches()
        self._seconds = {size: self._time(size) for size in limits.buckets}
        self._pair_seconds = self.model.attention_share * self._seconds[limits.max_tokens]
        self._pair_seconds /= limits.max_tokens
        self._pass_seconds = self._time_pass(0), self._time_pass(MAX_LOGPROBS)

    @traced("launch")
    def submit(self, batch: Batch) -> None:
        gpu = self.gpu
        place = next(self._wide_places) if batch.scores_in_passes else self._submitted % self.depth
        sampling, expected = self._sampler.sampling(batch.spans, place)
        if batch.masked:  # without rows, the sampler in the model's graph does nothing
            self._postponed, sampling = self._sampler.postponed(batch.spans, sampling), {}
        with gpu:
            for slot, penalties in batch.penalties.items():
                self._inbox.send(self._sampler.adjusting(slot, penalties))
                self._adjust()
            if batch.scores_in_passes:
                self._launch_wide(batch.spans, sampling)
            else:
                self.model.launch(batch.spans, sampling)
            quickly("cuEventRecord", self._events[place], gpu.stream)
        self._submitted += 1
        self._in_flight.append(InFlight(place, expected, self._inbox.sent))

    @traced("launch")
    def sample(self, masks: Masks) -> None:
        (step,) = self._in_flight
        self._sampler.set_masks(masks)
        with self.gpu:
            self._inbox.send(self._postponed)
            self._masked_samplers[bucket_for(len(step.expected), self.limits.row_buckets)]()
            quickly("cuEventRecord", self._events[step.place], self.gpu.stream)
        self._in_flight[0] = step._replace(sent=self._inbox.sent)

    def collect(self) -> StepOutput:
        self.wait()
        place, expected, sent = self._in_flight.popleft()
        self._inbox.fetched = max(self._inbox.fetched, sent)
        return StepOutput(self._sampler.read(place, expected))

    def ready(self) -> bool:
        return quickly("cuEventQuery", self._events[self._in_flight[0].place])

    def wait(self) -> None:
        if not self.ready():
            self._sleep_or_spin()

    def seconds(self, tokens: int, pairs: int = 0) -> float:
        return self._seconds[bucket_for(tokens, self.limits.buckets)] + pairs * self._pair_seconds

    def speculative_seconds(self, num_sequences: int, num_drafts: int) -> float:
        return self.seconds(num_sequences * (1 + num_drafts))

    def drafts(self, slot: int) -> list[int]:
        return []

    def spare_rows(self) -> int:
        if self._repeat_head and sum(s.place >= self.depth for s in self._in_flight) < WIDE_STEPS:
            return self.limits.max_tokens - self.limits.max_rows
        return 0

    def scoring_seconds(self, rows: int, logprobs: int) -> float:
        least, most = self._pass_seconds
        return -(-rows // self.limits.max_rows) * (least + (most - least) * logprobs / MAX_LOGPROBS)

    def reset(self) -> None:
        with self.gpu:
            self._inbox.reset()
        self._in_flight.clear()

    def close(self) -> None:
        self.gpu.close()

    def _launch_wide(self, spans: Sequence[Span], sampling: Message) -> None:
        """The layers run once, and the head and the sampler once for each `max_rows` rows."""
        assert self._repeat_head and self.spare_rows()
        rows, size = flatten(spans).rows, self.limits.max_rows
        self.model.launch(spans, self._sampler.part(sampling, 0))
        for first in range(size, len(rows), size):
            self._repeat_head(rows[first : first + size], self._sampler.part(sampling, first))

    @traced("wait")
    def _sleep_or_spin(self) -> None:
        """Only here may other threads have the GIL."""
        call(cu.cuEventSynchronize, self._events[self._in_flight[0].place])

    def _time(self, size: int) -> float:
        """On the GPU's clock, from the end of one such step to the end of the next."""
        text = known_text([0] * min(TIMED_CONTEXT, self.limits.max_context), self.limits)
        spans = list(text.mixed(size) if size > 1 else text.decoding(1))[-1]
        for _ in range(runs := 4 if size <= TIMED_CONTEXT else 2):
            self.submit(Batch(spans))
        ends = [self.collect().samples[0].device_time for _ in range(runs)]
        return max(float(np.diff(ends).min()), 1e-6)

    def _time_pass(self, logprobs: int) -> float:
        """Of the head and the sampler, as they score `max_rows` rows that the last step left."""
        if not self._repeat_head:
            return 0
        rows = list(range(self.limits.max_rows))
        span = Span(rows, 0, own_blocks(0), len(rows), 0, scorer(logprobs), targets=[0] * len(rows))
        with self.gpu:
            for place in range(runs := 3):
                self._repeat_head(rows, self._sampler.sampling([span], place)[0])
            self.gpu.synchronize()
        ends = [self._sampler.read(place, [None])[0].device_time for place in range(runs)]
        return float(np.diff(ends).min())

    @contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            with self.gpu:
                yield
        except OutOfMemory:
            raise TrtgenError(
                f"The model does not fit on the {self.gpu.target.name}. Lower max_batch, "
                "max_context or kv_cache_memory, free some memory, or use a smaller model."
            ) from None
