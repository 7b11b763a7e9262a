"""The CUDA executor. The host sends a step's inputs, launches a graph, and later reads tokens."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from trtgen.config import Wait
from trtgen.errors import TrtgenError
from trtgen.executor.cuda.capture import capture
from trtgen.executor.cuda.driver import Gpu, OutOfMemory, call, call_holding_gil
from trtgen.executor.cuda.runner import CudaRunner, StagedRunner
from trtgen.executor.cuda.sampler import CudaSampler, WantedLogprobs, sampler_input_sizes
from trtgen.executor.cuda.staging import StagingBuffer
from trtgen.executor.cuda.step_times import StepTimes
from trtgen.executor.devices import MIN_CAPABILITY
from trtgen.executor.limits import Limits, bucket_for
from trtgen.executor.memory_plan import LOGIT_BYTES
from trtgen.executor.protocol import drafter_info
from trtgen.executor.sizing import DoesNotFit
from trtgen.kernels.sampling.sampler import Masks, scorer
from trtgen.kernels.sampling.source import ROW
from trtgen.kernels.span import Span, flatten, own_blocks
from trtgen.reporting import traced
from trtgen.sampling_params import MAX_LOGPROBS
from trtgen.step.batch import Batch, StepOutput

MAX_DEPTH = 1024
MAX_QUEUED_SAMPLES = 2**17  # At 256 rows, this is a tenth of a second of the quickest steps.
# A step that scores more than `max_rows` prompt tokens runs the lm_head in several passes, and
# takes extra entries of the sampler's ring. This many such steps can be in flight.
MAX_SCORING_STEPS = 16


@dataclass(slots=True)
class InFlight:
    entry: int  # The step's first entry in the sampler's ring. This also picks its event.
    wanted_logprobs: WantedLogprobs
    words_sent: int = 0  # The staging buffer's count after this step's packets.
    logits: NDArray[np.float32] | None = None


class CudaExecutor:
    def __init__(self, load: Callable[[Gpu], CudaRunner], ordinal: int, wait: Wait) -> None:
        self.device = f"cuda:{ordinal}"
        self.gpu = Gpu(ordinal)
        self._in_flight: deque[InFlight] = deque()
        self._num_submitted = 0
        self._masked_rows = b""  # The sampler's rows of a step that waits for its masks.
        try:
            _check_capability(self.gpu)
            with self._allocating():
                self.model = load(self.gpu)
                self._allocate(wait)
        except BaseException:
            self.close()
            raise

    def free_bytes(self) -> int:
        with self.gpu:
            return self.gpu.free_bytes()

    @traced("warm-up")
    def start(self, limits: Limits) -> None:
        """Capture and time all steps. Later, the GPU allocates, compiles and reshapes nothing."""
        self.limits = limits
        self.drafter = drafter_info(self.model.drafter, limits)
        with self._allocating():
            self.model.capture(limits, self._staging, self._sampler)
            self._store_penalties = capture(self.gpu, self._sampler.store_penalties)
            self._sample_masked = {
                num_rows: capture(self.gpu, partial(self._sampler.sample_masked, num_rows))
                for num_rows in limits.row_buckets
            }
            self._staging.reset()  # Capturing has run `prepare` on empty packets.
            self.gpu.restore_fast_launches()
        self._times = StepTimes(self, self.model.attention_share)
        self._scoring_pass_seconds = (
            self._time_scoring_pass(0),
            self._time_scoring_pass(MAX_LOGPROBS),
        )

    @traced("launch")
    def submit(self, batch: Batch) -> None:
        if batch.scores_in_passes:
            entry = next(self._scoring_entries)
        else:
            entry = self._num_submitted % self.depth
        sample_rows, wanted_logprobs = self._sampler.pack_rows(batch.spans, entry)
        step = InFlight(entry, wanted_logprobs)
        with self.gpu:
            for slot, penalties in batch.penalties.items():
                self._staging.send(self._sampler.penalty_inputs(slot, penalties))
                self._store_penalties.launch()
            if batch.encodes:
                assert self.encoder
                self.encoder.encode(batch.encodes)
            if batch.masked or batch.returns_logits or batch.scores_in_passes:
                self._launch_in_parts(batch, sample_rows, step)
            else:
                self.model.launch(batch, sample_rows)
            self._record_end(step)
        self._num_submitted += 1
        self._in_flight.append(step)

    @traced("launch")
    def sample(self, masks: Masks) -> None:
        (step,) = self._in_flight
        self._sampler.set_masks(masks)
        num_rows = bucket_for(len(step.wanted_logprobs), self.limits.row_buckets)
        with self.gpu:
            self._staging.send({"sample_rows": self._masked_rows}, keep_others=True)
            self._sample_masked[num_rows].launch()
            if self._staged:
                self._staged.launch_rest()
            self._record_end(step)

    def collect(self) -> StepOutput:
        self.wait()
        step = self._in_flight.popleft()
        self._staging.words_read = max(self._staging.words_read, step.words_sent)
        return StepOutput(self._sampler.read(step.entry, step.wanted_logprobs), step.logits)

    def ready(self) -> bool:
        return call_holding_gil("cuEventQuery", self._events[self._in_flight[0].entry])

    def wait(self) -> None:
        if not self.ready():
            self._sleep_or_spin()

    def seconds(self, num_tokens: int, num_pairs: int = 0) -> float:
        return self._times.plain(num_tokens, num_pairs)

    def speculative_seconds(self, num_sequences: int, num_drafts: int) -> float:
        return self._times.speculative(num_sequences, num_drafts)

    def drafts(self, slot: int) -> list[int]:
        assert self._staged
        return self._staged.drafts(slot)

    def extra_scoring_rows(self) -> int:
        num_scoring = sum(step.entry >= self.depth for step in self._in_flight)
        if self._staged and num_scoring < MAX_SCORING_STEPS:
            return self.limits.max_tokens - self.limits.max_rows
        return 0

    def scoring_seconds(self, num_rows: int, num_logprobs: int) -> float:
        fastest, slowest = self._scoring_pass_seconds
        num_passes = -(-num_rows // self.limits.max_rows)
        return num_passes * (fastest + (slowest - fastest) * num_logprobs / MAX_LOGPROBS)

    def reset(self) -> None:
        if self.adapters:
            self.adapters.wait_for_uploads()
        with self.gpu:
            self._staging.reset()
        self._in_flight.clear()

    def close(self) -> None:
        self.gpu.close()

    def _allocate(self, wait: Wait) -> None:
        """Make what every model needs: the staging buffer, the sampler and the events."""
        model = self.model
        self.vocabulary = model.vocabulary
        self.encoder = model.encoder
        self.adapters = model.adapters
        self.limits = limits = model.limits
        self._staged = model if isinstance(model, StagedRunner) else None
        self.depth = min(MAX_DEPTH, MAX_QUEUED_SAMPLES // limits.max_rows)
        entries_per_scoring_step = -(-limits.max_tokens // limits.max_rows)
        num_entries = self.depth + MAX_SCORING_STEPS * entries_per_scoring_step
        self._scoring_entries = cycle(range(self.depth, num_entries, entries_per_scoring_step))

        modules = model.programs.modules
        input_sizes = model.input_sizes | sampler_input_sizes(self.vocabulary, limits)
        self._staging = StagingBuffer(self.gpu, modules["prepare"], input_sizes, limits.max_batch)
        self._sampler = CudaSampler(
            self.gpu,
            modules["sample"],
            self._staging,
            limits,
            self.vocabulary,
            logits_width=max(self.vocabulary, model.drafter.vocabulary if model.drafter else 0),
            num_entries=num_entries,
            workspace=self._staged.workspace if self._staged else None,
        )
        self._events = [self.gpu.event(blocking=wait == "sleep") for _ in range(num_entries)]

    def _launch_in_parts(self, batch: Batch, sample_rows: bytes, step: InFlight) -> None:
        """Launch a step that needs more from the host before its drafter may run."""
        if batch.masked:  # Without rows, the sampler in the model's graph does nothing.
            self._masked_rows = sample_rows
            sample_rows = b""
        pass_size = self.limits.max_rows * ROW.size
        launch = self._staged.launch_until_sampled if self._staged else self.model.launch
        launch(batch, sample_rows[:pass_size])
        if batch.scores_in_passes:
            self._score_remaining_rows(batch, sample_rows)
        # The logits are fetched now, as the drafter or the next step would overwrite them.
        num_rows = len(step.wanted_logprobs)
        if batch.borrows_logits:
            step.logits = self._pinned_logits[:num_rows]
            self.gpu.download_into(step.logits, self._sampler.logits)
        elif batch.returns_logits:
            step.logits = self.gpu.download(self._sampler.logits, num_rows, self.vocabulary)
        if self._staged and not batch.masked:
            self._staged.launch_rest()

    @cached_property
    def _pinned_logits(self) -> NDArray[np.float32]:
        """Host memory for a step's logits. It is large, so only the first request for them pays."""
        _, memory = self.gpu.pinned(self.limits.max_rows * self.vocabulary * LOGIT_BYTES)
        return np.frombuffer(memory, np.float32).reshape(-1, self.vocabulary)

    def _score_remaining_rows(self, batch: Batch, sample_rows: bytes) -> None:
        """Run the lm_head and the sampler on the rest of a step's rows, `max_rows` at a time."""
        assert self._staged and self.extra_scoring_rows()
        rows = flatten(batch.spans).rows
        for start in range(self.limits.max_rows, len(rows), self.limits.max_rows):
            end = start + self.limits.max_rows
            self._staged.sample_again(
                rows[start:end], sample_rows[start * ROW.size : end * ROW.size]
            )

    def _record_end(self, step: InFlight) -> None:
        call_holding_gil("cuEventRecord", self._events[step.entry], self.gpu.stream)
        step.words_sent = self._staging.words_sent

    @traced("wait")
    def _sleep_or_spin(self) -> None:
        """Wait for the oldest step. No other call of a plain step releases the GIL."""
        call(cu.cuEventSynchronize, self._events[self._in_flight[0].entry])

    def _time_scoring_pass(self, num_logprobs: int) -> float:
        """Time the lm_head and the sampler on `max_rows` rows of whatever the last step left."""
        if not self._staged:
            return 0
        rows = list(range(self.limits.max_rows))
        span = Span(
            rows, 0, own_blocks(0), len(rows), sampler=scorer(num_logprobs), targets=[0] * len(rows)
        )
        entries = range(3)
        with self.gpu:
            for entry in entries:
                self._staged.sample_again(rows, self._sampler.pack_rows([span], entry)[0])
            self.gpu.synchronize()
        ends = [self._sampler.read(entry, [None])[0].device_time for entry in entries]
        return float(np.diff(ends).min())

    @contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            with self.gpu:
                yield
        except OutOfMemory:
            raise DoesNotFit(f"The model does not fit on the {self.gpu.target.name}.") from None


def _check_capability(gpu: Gpu) -> None:
    if gpu.target.capability < MIN_CAPABILITY:
        raise TrtgenError(
            f"The {gpu.target.name} has compute capability {gpu.target.capability / 10}, "
            f'and trtgen needs {MIN_CAPABILITY / 10}. Use a newer GPU, or device="cpu".'
        )
