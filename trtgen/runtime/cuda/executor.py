"""The CUDA executor. A step is one captured graph, which leaves the next step's input behind."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from trtgen.graph.shapes import Shape, draft_shapes
from trtgen.reporting import traced
from trtgen.runtime import sampling
from trtgen.runtime.cuda.buffers import INDEX, RING, Buffers, offset, read_draws
from trtgen.runtime.cuda.capture import capture
from trtgen.runtime.cuda.driver import Gpu, call, has_happened
from trtgen.runtime.cuda.network import Network
from trtgen.runtime.cuda.steps import Steps
from trtgen.runtime.executor import Wait
from trtgen.runtime.sampling import Draw
from trtgen.sampling_params import SamplingParams

# The queue holds about this much work: enough to ride out a late host, and little to wait behind.
QUEUE_SECONDS = 0.003


class CudaExecutor:
    def __init__(
        self,
        load: Callable[[Gpu], Network],
        ordinal: int,
        wait: Wait,
        load_draft: Callable[[Gpu], Network] | None = None,
    ) -> None:
        self.device, self.depth, self.drafts = f"cuda:{ordinal}", 2, bool(load_draft)
        self._launched = self._live_rows = self._prompt_length = 0
        self._in_flight: deque[tuple[Shape, list[int]]] = deque()  # with the rows' `_logprobs`
        self._gpu = gpu = Gpu(ordinal)
        try:
            with gpu:
                self._network = network = load(gpu)
                self.buckets, self.vocabulary = network.buckets, network.vocabulary
                self._entry = self.buckets.max_batch - 1
                self._logprobs = [-1] * self.buckets.max_batch  # each row's option
                self._buffers = Buffers(gpu, self.buckets, self.vocabulary)
                self._draft = load_draft(gpu) if load_draft else None
                self._steps = Steps(gpu, self._buffers, network, self._draft)
                self._events = [gpu.event(blocking=wait == "sleep") for _ in range(RING)]
                chunks = [draft_shapes(trial)[0] for trial in self.buckets.trials if self._draft]
                with traced("warm-up"):
                    self._graphs = {s: self._capture(s) for s in (*self.buckets.shapes, *chunks)}
                    network.check(self)
                    if self._draft:
                        self._draft.check(self)
                    self._run_a_request()
                    gpu.restore_fast_launches()
                    # With no live rows, a step draws nothing.
                    self.seconds = {s: gpu.seconds(partial(self._run, s)) for s in self._graphs}
                    self.move_seconds = self._time_a_move() if self._entry else 0
            step = self.seconds[self.buckets.decodes[0]]
            self.depth = max(2, min(round(QUEUE_SECONDS / step), RING // 2))
        except BaseException:
            gpu.close()
            raise

    @traced("launch")
    def decode(self, shape: Shape, rows: int) -> None:
        with self._gpu:
            self._launch(shape, self._logprobs[:rows])

    def finished(self) -> bool:
        return has_happened(self._events[self._oldest])

    @traced("wait")
    def collect(self) -> list[list[Draw]]:
        place = self._oldest
        call(cu.cuEventSynchronize, self._events[place])
        shape, logprobs = self._in_flight.popleft()
        return read_draws(self._buffers.draw_ring[place], shape.outputs // shape.rows, logprobs)

    @traced("prefill")
    def prefill(self, shape: Shape, tokens: Sequence[int], start: int) -> None:
        with self._gpu:
            self._upload_chunk(tokens, start)
            self._launch(shape, self._logprobs[-1:])

    def begin(self, length: int, source: int = 0, cached: int = 0) -> None:
        self._prompt_length = length
        with self._gpu:
            self._move_caches(source, self._entry, cached)

    def configure(self, options: SamplingParams, prompt: Sequence[int], new: Sequence[int]) -> None:
        buffers, place = self._buffers, self._launched % RING
        staged = buffers.sampler_ring[place : place + 1]
        sampling.start(staged[0], options, prompt, new)
        size = staged.nbytes if staged[0]["adjusts"] else offset(buffers.sampler, "bias")
        self._logprobs[self._entry] = int(staged[0]["logprobs"])
        with self._gpu:
            self._gpu.upload(buffers.samplers + self._entry * staged.nbytes, staged, size)

    @traced("move")
    def move(self, source: int, target: int, length: int) -> None:
        buffers = self._buffers
        self._logprobs[target] = self._logprobs[source]
        with self._gpu:
            self._move_caches(source, target, length)
            for array, size in (
                (buffers.tokens, INDEX),
                (buffers.positions, INDEX),
                (buffers.samplers, buffers.sampler.itemsize),
            ):
                self._gpu.copy(array + target * size, array + source * size, size)

    def feed(self, tokens: Sequence[int]) -> None:
        with self._gpu:
            self._gpu.upload(self._buffers.tokens, np.array(tokens, np.int64))

    def score(self, tokens: Sequence[int], start: int) -> None:
        with self._gpu:
            self._upload_chunk(tokens, start)
            self._run(self.buckets.score)
            self._gpu.synchronize()  # the next chunk is staged in the same place

    def catch_up(self, shape: Shape, behind: int) -> None:
        with self._gpu:
            self._steps.recall(shape, behind)
            self._run(shape)

    def try_tokens(self, shape: Shape, tokens: Sequence[int]) -> None:
        with self._gpu:
            self._steps.try_tokens(shape, tokens)

    def read(self, output: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        array = np.empty(shape, np.float32)
        with self._gpu:
            self._gpu.download(array, self._network.outputs[output])
        return array

    def reset(self) -> None:
        with self._gpu:
            self._gpu.fill(self._buffers.control, 0, words=3)
            self._gpu.synchronize()
        self._launched = self._live_rows = 0
        self._in_flight.clear()

    def close(self) -> None:
        self._gpu.close()

    @property
    def _oldest(self) -> int:
        """The place in the rings of the step that is collected next."""
        return (self._launched - len(self._in_flight)) % RING

    def _launch(self, shape: Shape, logprobs: list[int]) -> None:
        gpu = self._gpu
        if self._live_rows != len(logprobs):
            self._live_rows = len(logprobs)
            gpu.fill(self._buffers.control, self._live_rows)
        self._run(shape)
        call(cu.cuEventRecord, self._events[self._launched % RING], gpu.stream)
        self._launched += 1
        self._in_flight.append((shape, logprobs))

    def _run(self, shape: Shape) -> None:
        call(cu.cuGraphLaunch, self._graphs[shape], self._gpu.stream)

    def _move_caches(self, source: int, target: int, length: int) -> None:
        for network in filter(None, (self._network, self._draft)):
            network.move(source, target, length)

    def _upload_chunk(self, tokens: Sequence[int], start: int) -> None:
        place, last = self._launched % RING, len(tokens) - 1
        staged = self._buffers.chunk_ring[place : place + 1]
        staged[0] = start, start + last, last, self._prompt_length, tokens[-1]  # it is the padding
        staged[0]["tokens"][: len(tokens)] = tokens
        self._gpu.upload(self._buffers.chunk, staged)

    def _capture(self, shape: Shape) -> Any:
        gpu, parts = self._gpu, self._steps.work(shape)

        def step() -> None:
            for enqueue in parts:
                enqueue()

        step()  # TensorRT finishes its set-up in the first run, which cannot be captured
        graph = capture(gpu, step, self._steps.read_once(shape))
        call(cu.cuGraphLaunch, graph, gpu.stream)  # and the driver in the first launch
        return graph

    def _time_a_move(self) -> float:
        """Behind a step, as after a prompt. On an idle GPU it would take as long as our calls."""
        self._run(self.buckets.prefills[-1])
        return self._gpu.seconds(partial(self.move, self._entry, 0, self.buckets.max_context))

    def _run_a_request(self) -> None:
        """A tiny one, which loads every kernel that a request needs."""
        self.begin(1)
        self.configure(SamplingParams(), [0], [])
        self.prefill(self.buckets.prefills[0], [0], 0)
        self.move(self._entry, 0, 1)
        self.decode(self.buckets.decodes[0], 1)
        self.reset()
