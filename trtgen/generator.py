"""The public object."""

import secrets
import time
import weakref
from collections import deque
from collections.abc import Generator as Stream
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.build import Location, open_engine
from trtgen.engine.export import Export, is_export
from trtgen.errors import ArgumentError
from trtgen.pacing import Pacer
from trtgen.reader import Reader, not_finite
from trtgen.reporting import traced
from trtgen.results import Chunk, Result
from trtgen.runtime.devices import choose_gpu, open_executor
from trtgen.runtime.executor import Wait
from trtgen.runtime.options import GivenOptions, Options
from trtgen.runtime.scheduler import Request, Scheduler
from trtgen.runtime.turns import Turns
from trtgen.text.tokenizer import Messages, Prompt, Tokenizer, is_batch, plain


class Generator:
    """Generates text from an engine. Threads may share one.

    `engine` is an engine folder, or a hub id or checkpoint folder, whose engine is built on first
    use. `device` is "auto", "cpu", "cuda" or "cuda:N". With `wait="sleep"` the host sleeps while
    the GPU works, which frees most of a core and makes the gaps between tokens less even.

    `engine` may also be your own export: an ONNX file, a plan file or an ICudaEngine. Only then
    `tokenizer` (a hub id, a folder or a transformers tokenizer) and the two limits may be given.
    """

    @traced("load")
    def __init__(
        self,
        engine: Location | Any,
        device: str = "auto",
        *,
        wait: Wait = "spin",
        tokenizer: Location | Any | None = None,
        max_context: int | None = None,
        max_batch: int | None = None,
    ) -> None:
        if wait not in ("spin", "sleep"):
            raise ArgumentError(f'wait must be "spin" or "sleep", not {wait!r}.')
        gpu, settings = choose_gpu(device), (tokenizer, max_context, max_batch)
        if not is_export(engine) and any(setting is not None for setting in settings):
            raise ArgumentError(
                "tokenizer, max_context and max_batch are for ONNX files and TensorRT engines. "
                "An engine folder has its own, which `build` sets."
            )
        model = Export(engine, *settings) if is_export(engine) else open_engine(engine)
        executor = open_executor(model, gpu, wait)
        self._scheduler = Scheduler(executor)
        self._turns = Turns(self._scheduler)
        self._finalizer = weakref.finalize(self, self._turns.close)
        self._paced = gpu is not None and wait == "spin"
        self.device, self._vocabulary = executor.device, executor.vocabulary
        self.max_context, self.max_batch = executor.buckets.max_context, executor.buckets.max_batch
        self._defaults = model.conventions.generation
        self._tokenizer = Tokenizer(model.conventions, self._vocabulary, self.max_context)

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is a sequence of str
        self, prompt: str | Sequence[int] | Messages, **options: Unpack[GivenOptions]
    ) -> Result: ...
    @overload
    def generate(
        self, prompt: Sequence[str | Sequence[int] | Messages], **options: Unpack[GivenOptions]
    ) -> list[Result]: ...
    @overload
    def generate(self, prompt: Any, **options: Unpack[GivenOptions]) -> Any: ...
    def generate(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Result | list[Result]:
        """Continue a text or token ids. A list of prompts runs as a batch and gives a list."""
        batch = is_batch(prompt)
        readers = self._readers(plain(prompt) if batch else [prompt], options)
        self._read_all(readers)
        results = [reader.result() for reader in readers]
        return results if batch else results[0]

    def chat(self, messages: Messages, **options: Unpack[GivenOptions]) -> Result:
        """Answer a conversation, through the checkpoint's chat template."""
        if not (
            isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping)
        ):
            raise ArgumentError('chat takes messages such as [{"role": "user", "content": "Hi"}].')
        return self.generate(messages, **options)

    def stream(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Stream[Chunk, None, None]:
        """Yield a chunk for each new token. Leaving the loop early cancels the request."""
        if is_batch(prompt):
            raise ArgumentError("stream takes one prompt. Pass a list of prompts to generate.")
        return self._stream(*self._readers([prompt], options))

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The logits after each token of one prompt, as float32 [tokens, vocabulary]."""
        self._turns.check_open()
        request = Request(self._tokenizer.encode(prompt), Options(), limit=0, scoring=True)
        try:
            self._scheduler.submit(request)
            self._turns.wait_until(lambda: request.done)
        finally:
            self._scheduler.cancel(request)
        assert request.logits is not None
        if not (finite := np.isfinite(request.logits).all(axis=1)).all():
            raise not_finite(int(finite.argmin()))
        return request.logits

    def close(self) -> None:
        """Free the device. Requests that are still running end with an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _readers(self, prompts: list[Prompt], given: GivenOptions) -> list[Reader]:
        started = time.perf_counter()
        self._turns.check_open()
        options = Options.resolve(given, self._defaults, self._vocabulary)
        stop_ids = options.stop_token_ids | self._tokenizer.special_ids(options.stop)
        readers = []
        for tokens in map(self._tokenizer.encode, prompts):
            seed = secrets.randbits(64) if given.get("seed") is None else options.seed
            limit = min(options.max_new_tokens, self.max_context - len(tokens))
            request = Request(tokens, replace(options, seed=seed, stop_token_ids=stop_ids), limit)
            readers.append(Reader(request, self._tokenizer, started))
        return readers

    def _stream(self, reader: Reader) -> Stream[Chunk, None, None]:
        pacer = Pacer()
        try:
            self._scheduler.submit(reader.request)
            while not reader.finish_reason:
                self._turns.wait_until(reader.ready)
                chunk = reader.read()
                # Holding a token takes the interpreter, so it must keep nothing else waiting.
                alone = self._scheduler.load == 1 and not reader.ready()
                if chunk.finish_reason:  # the caller may never ask again
                    self._scheduler.cancel(reader.request)
                if self._paced and alone:
                    pacer.hold(chunk.device_time)
                yield chunk
        finally:
            self._scheduler.cancel(reader.request)

    def _read_all(self, readers: list[Reader]) -> None:
        """Keep the batch full, but queue no more than that, so that other callers get a turn."""
        waiting = deque(reader for reader in readers if not reader.finish_reason)
        active: list[Reader] = []
        try:
            while waiting or active:
                while waiting and len(active) < 2 * self.max_batch:
                    active.append(waiting.popleft())
                    self._scheduler.submit(active[-1].request)
                self._turns.wait_until(lambda: any(map(Reader.ready, active)))
                for reader in active:
                    while reader.ready():
                        reader.read()
                    if reader.finish_reason:
                        self._scheduler.cancel(reader.request)
                active[:] = [reader for reader in active if not reader.finish_reason]
        finally:
            for reader in active:
                self._scheduler.cancel(reader.request)
