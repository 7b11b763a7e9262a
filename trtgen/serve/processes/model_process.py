"""The process that has the device. It runs the engine loop, and sends a message for each step."""

import gc
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty
from typing import Any, NamedTuple

import msgspec

from trtgen.adapters import Adapters, require_adapters
from trtgen.child import Parent
from trtgen.core.loop import Loop
from trtgen.errors import TrtgenError
from trtgen.executor.devices import choose_gpu
from trtgen.executor.kv_cache_size import LARGEST_SHARE
from trtgen.generator import Generator, adapters_of, core_of
from trtgen.reporting import log
from trtgen.request import LoopStats, Request, RequestOutput, RequestStats
from trtgen.serve.processes.channel import connect_to_front_end, send_to_front_end
from trtgen.serve.processes.pickled import Pickled
from trtgen.structured.compiler import GrammarCompiler
from trtgen.structured.guide import Guide

# After this long without work, the process collects garbage and sends a heartbeat.
IDLE_SECONDS = 1
COMMAND_SECONDS = 0.001  # This is the most time between two steps for taking commands.
STATS_SECONDS = 0.05  # This is the least time between two reports of a busy loop's statistics.
NUM_COMPILER_THREADS = 2


class Command(NamedTuple):
    """A message from the front end.

    The requests of one message join the same step, so they compute a common prefix only once.
    """

    add: tuple[Request, ...] = ()
    abort: tuple[int, ...] = ()


class StepMessage(msgspec.Struct, array_like=True, gc=False):
    """A message to the front end. One with a `failure` is the last."""

    outputs: list[RequestOutput]
    stats: LoopStats | None = None
    failure: str | None = None


def main(*channel: str) -> None:
    """Load the model, and then run the engine loop for the front end.

    The first message has Generator's arguments. The reply is a ModelInfo or an error's text.
    """
    parent = connect_to_front_end(*channel)
    try:
        generator = Generator(**with_serving_defaults(parent.messages.get().load()))
    except TrtgenError as error:
        return send_to_front_end(parent, str(error))
    loop, model_info = core_of(generator)
    grammars = GrammarCompiler(model_info.conventions, model_info.vocabulary)
    with suppress(TrtgenError):  # The workers then refuse the requests that need a grammar.
        grammars.prepare()
    _stop_full_collections()
    send_to_front_end(parent, model_info._replace(adapters=tuple(generator.adapters)))
    try:
        LoopRunner(loop, parent, grammars, adapters_of(generator)).run()
    except Exception as error:
        if not isinstance(error, TrtgenError):
            log.exception("The engine loop failed.")
        failure = str(error) or type(error).__name__
        parent.send(msgspec.msgpack.encode(StepMessage([], failure=failure)))


def with_serving_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Add the server's defaults to Generator's arguments.

    A server has its GPU's memory to itself, but shares the host's.
    """
    if choose_gpu(arguments.get("device", "auto")) is None:
        return {**arguments, "device": "cpu"}
    return {"kv_cache_memory": LARGEST_SHARE, **arguments}


def _stop_full_collections() -> None:
    """Turn off automatic full garbage collections, which would stall the GPU.

    `LoopRunner` makes one whenever it is idle.
    """
    gc.collect()
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 2**30)


class LoopRunner:
    """Passes the front end's requests to the engine loop, and the loop's outputs back."""

    def __init__(
        self,
        loop: Loop,
        parent: Parent[Pickled],
        grammars: GrammarCompiler,
        adapters: Adapters | None = None,
    ) -> None:
        self._loop = loop
        self._parent = parent
        self._grammars = grammars
        self._adapters = adapters
        self._compiler_threads = ThreadPoolExecutor(NUM_COMPILER_THREADS)
        self._compiling_ids: set[int] = set()  # An id leaves this set if its request is aborted.
        self._compiled = deque[Future[list[tuple[Request, Guide | None]]]]()
        self._outputs = deque[RequestOutput]()  # The loop's timer thread may append at any time.
        self._encode = msgspec.msgpack.Encoder().encode
        self._stats_due = 0.0

    def run(self) -> None:
        while True:
            if not (self._loop.num_requests or self._outputs):
                self._wait_for_command()
            self._take_commands()
            if self._loop.num_requests:
                self._loop.wait_for_a_step()
            outputs = [self._outputs.popleft() for _ in range(len(self._outputs))]
            self._parent.send(self._encode(StepMessage(outputs, self._stats_if_due())))

    def _wait_for_command(self) -> None:
        try:
            self._execute(self._parent.messages.get(timeout=IDLE_SECONDS))
        except Empty:
            gc.collect()

    def _take_commands(self) -> None:
        messages = self._parent.messages
        deadline = time.perf_counter() + COMMAND_SECONDS
        while not messages.empty() and time.perf_counter() < deadline:
            self._execute(messages.get())
        while self._compiled:
            for request, guide in self._compiled.popleft().result():
                self._add_compiled(request, guide)

    def _execute(self, message: Pickled) -> None:
        command: Command = message.load()
        for request_id in command.abort:
            self._compiling_ids.discard(request_id)
            self._loop.abort_request(request_id)
        if any(request.params.masked for request in command.add):
            self._compiling_ids.update(request.id for request in command.add)
            compiling = self._compiler_threads.submit(self._compile, command.add)
            compiling.add_done_callback(self._hand_over)
        else:
            for request in command.add:
                self._add(request)

    def _compile(self, requests: tuple[Request, ...]) -> list[tuple[Request, Guide | None]]:
        """Make the requests' guides. This runs in another thread, while the steps go on."""
        compiled = []
        for request in requests:
            guide = None
            if request.id in self._compiling_ids:
                with suppress(TrtgenError):  # Only this request fails, in `_add_compiled`.
                    guide = self._grammars.guide(request.params)
            compiled.append((request, guide))
        return compiled

    def _hand_over(self, compiled: Future[list[tuple[Request, Guide | None]]]) -> None:
        self._compiled.append(compiled)
        self._parent.messages.put(Pickled.of(Command()))  # This wakes an idle runner.

    def _add_compiled(self, request: Request, guide: Guide | None) -> None:
        if request.id not in self._compiling_ids:
            return
        self._compiling_ids.remove(request.id)
        if guide is None and request.params.masked:
            now = time.perf_counter()
            failed = RequestOutput(request.id, 0, (), now, RequestStats(), ending="too_complex")
            self._outputs.append(failed)
        else:
            self._add(request, guide)

    def _add(self, request: Request, guide: Guide | None = None) -> None:
        name = request.params.adapter  # A worker has checked it.
        adapter = None if name is None else require_adapters(self._adapters).find(name)
        self._loop.add_request(request, self._outputs.append, guide, adapter)

    def _stats_if_due(self) -> LoopStats | None:
        now = time.perf_counter()
        if now < self._stats_due and self._loop.num_requests:
            return None
        self._stats_due = now + STATS_SECONDS
        return self._loop.stats()
