"""Which request runs in which row, and which step is launched next. It knows no device."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import Shape
from trtgen.runtime import prompts
from trtgen.runtime.executor import Executor
from trtgen.runtime.options import Options
from trtgen.runtime.sampling import NOT_FINITE, Draw

Ending = Literal["stop", "length", "not finite"]


@dataclass(eq=False)
class Request:
    prompt: list[int]
    options: Options
    limit: int  # of new tokens
    scoring: bool = False  # it wants the prompt's logits, and no tokens
    logits: NDArray[np.float32] | None = None
    draws: list[tuple[Draw, float]] = field(default_factory=list)  # each with its time of arrival
    cancelled: bool = False

    def ending(self, count: int) -> Ending | None:
        """Why the request ends after its first `count` draws, if it does."""
        token = self.draws[count - 1][0].token if count else None
        if token == NOT_FINITE:
            return "not finite"
        if token in self.options.stop_token_ids:
            return "stop"
        return "length" if count >= self.limit else None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.draws)

    @property
    def done(self) -> bool:
        if self.scoring:
            return self.cancelled or self.logits is not None
        return self.cancelled or self.ending(len(self.draws)) is not None


@dataclass(eq=False)
class Slot:
    """A request that holds a row."""

    request: Request
    length: int  # its tokens, counting those that launched steps will draw
    chunks: deque[tuple[Shape, int, int]]  # what is left of its prompt
    valid_up_to: float  # past this length, its cache must be computed again

    @property
    def spent(self) -> bool:
        last = min(len(self.request.prompt) + self.request.limit, self.valid_up_to + 1)
        return self.request.done or self.length >= last


class Scheduler:
    """Any thread may submit or cancel. One thread at a time calls `advance`.

    A request that grows past `stable_length` (see the spec) enters again, with all that it has.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._requests: dict[Request, None] = {}  # all that is needed to start again, in order
        self._waiting: deque[Request] = deque()
        self._entering: Slot | None = None
        self._running: list[Slot] = []  # by row, without holes
        self._in_flight: deque[list[Slot]] = deque()  # for each launched step, whom it draws for
        self._interrupted = False

    @property
    def load(self) -> int:
        """How many requests are submitted and not yet cancelled."""
        return len(self._requests)

    def submit(self, request: Request) -> None:
        self._requests[request] = None
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Every submitted request ends here, also one that has finished."""
        request.cancelled = True
        self._requests.pop(request, None)

    def advance(self) -> None:
        """Fill the device's queue, then wait for its oldest step and hand out the tokens."""
        if self._interrupted:
            self._start_again()
        self._interrupted = True
        while len(self._in_flight) < self.executor.depth and self._launch():
            pass
        if self._in_flight:
            draws, now = self.executor.collect(), time.perf_counter()
            for slot, draw in zip(self._in_flight.popleft(), draws, strict=False):
                if not slot.request.done:  # else this step ran ahead of a stop
                    slot.request.draws.append((draw, now))
                    if slot.request.length > slot.valid_up_to:
                        self._waiting.appendleft(slot.request)
        self._interrupted = False

    def _launch(self) -> bool:
        """Launch a step. False means that the caller should look at the results first."""
        self._release()
        while not self._entering and self._waiting and self._has_room():
            request = self._waiting.popleft()
            if request.done or self._holds(request):
                continue
            if request.scoring:
                request.logits = prompts.score(self.executor, request.prompt)
                return False
            length, stable = request.length, self.executor.buckets.stable_length
            chunks = deque(prompts.chunks(self.executor.buckets, length))
            self._entering = Slot(request, length, chunks, stable if length <= stable else math.inf)
            self.executor.clear(length)

        if self._entering:
            self._prefill(self._entering)
        elif self._running:
            self._decode()
        else:
            return False
        return True

    def _prefill(self, slot: Slot) -> None:
        request, executor = slot.request, self.executor
        new = [draw.token for draw, _ in request.draws]
        shape, start, end = slot.chunks.popleft()
        if slot.chunks:  # what this step draws is of no use
            executor.prefill(shape, (request.prompt + new)[start:end], start)
            self._in_flight.append([])
            return
        executor.configure(request.options, request.prompt, new)
        executor.prefill(shape, (request.prompt + new)[start:end], start)
        self._in_flight.append([slot])
        entry = executor.buckets.max_batch - 1
        if len(self._running) != entry:
            executor.move(entry, len(self._running), slot.length)
        slot.length += 1
        self._running.append(slot)
        self._entering = None

    def _decode(self) -> None:
        rows, length = len(self._running), max(slot.length for slot in self._running)
        self.executor.decode(self.executor.buckets.decode(rows, length), rows)
        self._in_flight.append(self._running.copy())
        for slot in self._running:
            slot.length += 1

    def _release(self) -> None:
        """Free the rows that need no more steps, and fill each hole with the last row."""
        if self._entering and self._entering.request.done:
            self._entering = None
        for row in reversed(range(len(self._running))):
            if self._running[row].spent:
                last = self._running.pop()
                if row < len(self._running):
                    self.executor.move(len(self._running), row, last.length - 1)
                    self._running[row] = last

    def _has_room(self) -> bool:
        return len(self._running) < self.executor.buckets.max_batch

    def _holds(self, request: Request) -> bool:
        """Whether it has a row already: one that is submitted during a restart is queued twice."""
        slots = (slot for step in (self._running, *self._in_flight) for slot in step)
        return any(slot.request is request for slot in slots)

    def _start_again(self) -> None:
        """Recover from an exception, such as Ctrl-C, at any point of `advance`.

        Every request goes back in line, with the tokens it has as part of its prompt. Draws depend
        only on seed and position, so it goes on as it would have.
        """
        self.executor.reset()
        self._entering, self._running, self._in_flight = None, [], deque()
        self._waiting.clear()
        self._waiting.extendleft(reversed(list(self._requests)))
