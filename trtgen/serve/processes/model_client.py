"""The front end's handle on the model process."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from typing import Any

import msgspec

from trtgen.core.async_loop import Waiters, max_burst
from trtgen.errors import TrtgenError
from trtgen.inputs.processor import ModelInfo
from trtgen.outputs import Chunk
from trtgen.parsing.output_processor import OutputProcessor
from trtgen.request import LoopStats, RequestOutput
from trtgen.serve import limits
from trtgen.serve.processes.channel import Child
from trtgen.serve.processes.model_process import Command, StepMessage
from trtgen.serve.protocol.prompt_tokens import PromptReader

# A front end that is behind sends the tokens of this many steps in one write, which costs less for
# each token. More would show as gaps. Further steps wait in the socket, and once the socket is
# full, the engine loop waits too.
MAX_STEPS_PER_WRITE = 3

Reader = OutputProcessor | PromptReader
IndexedChunks = list[tuple[int, Chunk]]  # Each chunk comes with the index of its reader.


class ModelClient:
    def __init__(self, child: Child) -> None:
        self.stats = LoopStats()
        self._child = child
        # The keys are request ids.
        self._receivers: dict[int, Callable[[RequestOutput], None]] = {}
        self._waiters = Waiters()
        self._num_generating = 0
        self._last_heard = 0.0
        self._failure: str | None = None

    async def load(self, arguments: Mapping[str, Any]) -> ModelInfo:
        """Load the model with Generator's `arguments`."""
        self._child.send(arguments)
        try:
            reply: ModelInfo | str = await self._child.receive()
        except EOFError:
            reply = "The process that loads the model died. It may have run out of memory."
        if isinstance(reply, str):
            raise TrtgenError(reply)
        return reply

    async def generate(self, groups: Iterable[list[Reader]]) -> AsyncGenerator[IndexedChunks, None]:
        """Run the readers' requests, and yield their chunks in bursts.

        Each group is sent in one message, and indices count through all groups. Other tasks get a
        turn after each burst. Closing the generator aborts the requests that are still running.
        """
        active: dict[int, Reader] = {}
        num_readers = 0
        self._num_generating += 1
        try:
            for group in groups:
                active |= {i: r for i, r in enumerate(group, num_readers) if not r.finished}
                num_readers += len(group)
                self._submit(group)
                await asyncio.sleep(0)

            def any_ready() -> bool:
                for reader in active.values():  # noqa: SIM110 (`any` is slower, for each token)
                    if reader.ready():
                        return True
                return False

            while active:
                if not any_ready():
                    if self._failure:
                        raise TrtgenError(self._failure)
                    await self._waiters.until(any_ready)
                chunks: IndexedChunks = []
                # With a shorter burst than a write's steps, this task could never catch up.
                burst = max(MAX_STEPS_PER_WRITE, max_burst(self._num_generating))
                for index, reader in list(active.items()):
                    while reader.ready():
                        if len(chunks) == burst:
                            yield chunks
                            chunks = []
                            await asyncio.sleep(0)
                        chunks.append((index, reader.take()))
                    if reader.finished:
                        self._abort([active.pop(index)])
                yield chunks
        finally:
            self._num_generating -= 1
            self._abort(active.values())

    async def receive_outputs(self) -> str:
        """Hand each output to its reader until the model process fails. Return why it failed."""
        decode = msgspec.msgpack.Decoder(StepMessage).decode
        self._last_heard = time.monotonic()
        watchdog = asyncio.create_task(self._kill_when_silent())
        try:
            while True:
                for _ in range(MAX_STEPS_PER_WRITE):
                    message = decode(await self._child.receive_bytes())
                    if message.failure:
                        return message.failure
                    self._deliver(message)
                    self._last_heard = time.monotonic()
                await asyncio.sleep(0)
        except EOFError:
            if watchdog.done():
                return f"The model has not finished a step in {limits.STEP_SECONDS} seconds."
            return "The process that runs the model died."
        finally:
            watchdog.cancel()
            self._child.kill()

    def fail(self, message: str) -> None:
        """Give an error to all who wait for a token, now or later."""
        self._failure = message
        self._waiters.fail(TrtgenError(message))

    async def _kill_when_silent(self) -> None:
        """Kill the model process once it has sent nothing for too long.

        A timeout around each message would do the same, but would slow every token.
        """
        while time.monotonic() < self._last_heard + limits.STEP_SECONDS:
            await asyncio.sleep(1)
        self._child.kill()

    def _submit(self, readers: list[Reader]) -> None:
        to_run = [reader for reader in readers if not reader.request.is_empty]
        self._receivers |= {reader.request.id: reader.add for reader in to_run}
        self._child.send(Command(add=tuple(reader.request for reader in to_run)))

    def _abort(self, readers: Iterable[Reader]) -> None:
        """End those of the readers' requests that the engine loop has not ended itself."""
        ids = [r.request.id for r in readers if self._receivers.pop(r.request.id, None)]
        if ids:
            self._child.send(Command(abort=tuple(ids)))

    def _deliver(self, message: StepMessage) -> None:
        receivers = self._receivers
        for output in message.outputs:
            receiver = receivers.get(output.request_id)
            if receiver:
                receiver(output)
                if output.ending:
                    del receivers[output.request_id]
        if message.stats:
            self.stats = message.stats
        self._waiters.wake()
