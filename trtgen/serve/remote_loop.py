"""The front end's stand-in for the loop, which runs in another process."""

import asyncio
import pickle
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from itertools import count
from typing import Any

import msgspec

from trtgen.core.async_loop import Waiters, burst_among
from trtgen.core.sequence import Sequence
from trtgen.errors import TrtgenError
from trtgen.inputs.processor import Input, ModelInfo
from trtgen.outputs import Chunk
from trtgen.parsing.output_processor import OutputQueue
from trtgen.serve import loop_process, settings
from trtgen.serve.channel import Child

# A front end that is behind sends this many steps in one write, which costs less for each token.
# More would make gaps. Further steps wait in the socket, and once that is full the loop waits too.
STEPS_AT_ONCE = 3

Arrivals = list[tuple[int, Chunk]]  # each with the index of its queue, counted through all groups


class RemoteLoop:
    """A sequence that is submitted here gets its samples, as in a Loop."""

    def __init__(self, child: Child) -> None:
        self._child, self._waiters, self._counter = child, Waiters(), count()
        self._open: dict[int, Sequence] = {}
        self._numbers: dict[Sequence, int] = {}
        self._failure, self._readers = "", 0

    async def open(self, arguments: Mapping[str, Any]) -> ModelInfo:
        """Load the model, with Generator's `arguments`."""
        self._child.send(pickle.dumps(arguments))
        try:
            loaded: ModelInfo | str = pickle.loads(await self._child.receive())
        except EOFError:
            loaded = "The process that loads the model died. It may have run out of memory."
        if isinstance(loaded, str):
            raise TrtgenError(loaded)
        return loaded

    def submit(self, *sequences: Sequence) -> None:
        """They arrive between the same two steps, so that they compute a common prefix once."""
        numbered = {next(self._counter): sequence for sequence in sequences}
        self._open |= numbered
        self._numbers |= {sequence: number for number, sequence in numbered.items()}
        self._child.send(pickle.dumps({n: Input.of(sequence) for n, sequence in numbered.items()}))

    def cancel(self, sequence: Sequence) -> None:
        if (number := self._numbers.pop(sequence, None)) is None:  # it was only echoed
            return
        del self._open[number]
        if not sequence.finished:
            self._child.send(pickle.dumps({number: None}))

    def wait_until(self, ready: Callable[[], bool]) -> Awaitable[None]:
        if self._failure:
            raise TrtgenError(self._failure)
        return self._waiters.until(ready)

    def fail(self, message: str) -> None:
        """All who wait, now or later, get an error."""
        self._failure = message
        self._waiters.fail(TrtgenError(message))

    async def read(self, groups: Iterable[list[OutputQueue]]) -> AsyncGenerator[Arrivals, None]:
        """Run the sequences, and yield what arrives. Other tasks have a turn after each burst."""
        active: dict[int, OutputQueue] = {}
        indices = count()
        self._readers += 1
        try:
            for group in groups:
                active |= {i: q for q, i in zip(group, indices, strict=False) if not q.finished}
                self.submit(*(queue.sequence for queue in group if not queue.sequence.finished))
                await asyncio.sleep(0)
            while active:
                if not any(map(OutputQueue.ready, active.values())):
                    await self.wait_until(lambda: any(map(OutputQueue.ready, active.values())))
                arrivals: Arrivals = []
                burst = max(STEPS_AT_ONCE, burst_among(self._readers))  # or it would fall behind
                for index, queue in list(active.items()):
                    while queue.ready():
                        if len(arrivals) == burst:
                            yield arrivals
                            arrivals = []
                            await asyncio.sleep(0)
                        arrivals.append((index, queue.take()))
                        if queue.finish_reason:
                            self.cancel(active.pop(index).sequence)
                yield arrivals
        finally:
            self._readers -= 1
            for queue in active.values():
                self.cancel(queue.sequence)

    async def run(self) -> str:
        """Hand out samples until the loop fails. Returns why it did."""
        decode = msgspec.msgpack.Decoder(loop_process.StepMessage).decode
        try:
            while True:
                async with asyncio.timeout(settings.STEP_SECONDS):
                    for _ in range(STEPS_AT_ONCE):
                        if isinstance(step := decode(await self._child.receive()), str):
                            return step
                        now = time.perf_counter()
                        for number, samples, cached_tokens in step:
                            if sequence := self._open.get(number):
                                sequence.cached_tokens = cached_tokens
                                if not sequence.samples and sequence.unscored:
                                    sequence.add_scores(samples, now)
                                    continue
                                for sample in samples:
                                    sequence.append(sample, now)
                        self._waiters.wake()
                await asyncio.sleep(0)
        except EOFError:
            return "The process that runs the model died."
        except TimeoutError:
            return f"The model has not finished a step in {settings.STEP_SECONDS} seconds."
        finally:
            self._child.kill()
