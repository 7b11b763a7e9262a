"""The public object."""

import asyncio
import secrets
import time
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from collections.abc import Generator as Stream
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from trtgen.delivery import Delivery
from trtgen.engine.draft import with_speculation
from trtgen.engine.folder import Engine
from trtgen.engine.load import load_engine
from trtgen.engine.locations import Location
from trtgen.errors import ArgumentError, BatchError, whole_number
from trtgen.exports.export import Export, is_export
from trtgen.outputs import Chunk, Result
from trtgen.reader import Reader, not_finite
from trtgen.reporting import traced
from trtgen.runtime.devices import choose_gpu, open_executor
from trtgen.runtime.executor import Executor, Wait
from trtgen.runtime.request import Request
from trtgen.runtime.scheduler import Scheduler
from trtgen.runtime.turns import Turns
from trtgen.sampling_params import GivenParams, SamplingParams
from trtgen.text.tokenizer import Messages, Prompt, Tokenizer, is_batch


class Generator:
    """Generates text from an engine. Threads and asyncio tasks may share one.

    `engine` is an engine folder, or a hub id or checkpoint folder, whose engine is built on first
    use. `device` is "auto", "cpu", "cuda" or "cuda:N". With `wait="sleep"` the host sleeps while
    the GPU works, which frees most of a core and makes the gaps between tokens less even.

    `gap_budget` is the most seconds that new prompts add to a gap of a running stream, by default
    one step. With `reuse_cache`, a prompt takes over what it shares with an earlier request.

    `speculate` is "ngram", or a smaller model with the same tokenizer. Steps then check several
    proposed tokens at once, where that pays. Only rounding differs, and tokens come in bursts.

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
        gap_budget: float | None = None,
        reuse_cache: bool = True,
        speculate: Location | None = None,
        tokenizer: Location | Any | None = None,
        max_context: int | None = None,
        max_batch: int | None = None,
    ) -> None:
        if wait not in ("spin", "sleep"):
            raise ArgumentError(f'wait must be "spin" or "sleep", not {wait!r}.')
        if gap_budget is not None and not (isinstance(gap_budget, Real) and gap_budget >= 0):
            raise ArgumentError(f"gap_budget must be 0 or more seconds, not {gap_budget!r:.80}.")
        gpu, settings = choose_gpu(device), (tokenizer, max_context, max_batch)
        if not is_export(engine) and any(setting is not None for setting in settings):
            raise ArgumentError(
                "tokenizer, max_context and max_batch are for ONNX files and TensorRT engines. "
                "An engine folder has its own, which `build` sets."
            )
        if is_export(engine) and speculate is not None:
            raise ArgumentError("speculate needs an engine folder or a checkpoint, not an export.")

        def start(model: Engine | Export) -> tuple[Engine | Export, Executor]:
            if isinstance(model, Export):
                return model, open_executor(model, gpu, wait)
            use = partial(open_executor, model, gpu, wait)
            return model, with_speculation(model, speculate, lambda draft: use(draft=draft))

        model, executor = (
            start(Export(engine, *settings)) if is_export(engine) else load_engine(engine, start)
        )
        self._scheduler = Scheduler(executor, gap_budget, reuse_cache)
        self._turns = Turns(self._scheduler)
        self._delivery = Delivery(self._scheduler, self._turns, gpu is not None and wait == "spin")
        # Streams hold the delivery, so they can outlive this object.
        self._finalizer = weakref.finalize(self._delivery, self._turns.close)
        self.device, self._vocabulary = executor.device, executor.vocabulary
        self.max_context, self.max_batch = executor.buckets.max_context, executor.buckets.max_batch
        self._tokenizer = Tokenizer(model.conventions, self._vocabulary, self.max_context)
        self._defaults = self._tokenizer.generation

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is a sequence of str
        self, prompt: str | Sequence[int] | Messages, **options: Unpack[GivenParams]
    ) -> Result: ...
    @overload
    def generate(
        self, prompt: Sequence[str | Sequence[int] | Messages], **options: Unpack[GivenParams]
    ) -> list[Result]: ...
    @overload
    def generate(self, prompt: Any, **options: Unpack[GivenParams]) -> Any: ...
    def generate(self, prompt: Prompt, **options: Unpack[GivenParams]) -> Result | list[Result]:
        """Continue a text or token ids. A list of prompts runs as a batch and gives a list."""
        self._delivery.read_all(readers := self._readers(prompt, options))
        return _results(prompt, readers)

    @overload
    async def agenerate(  # type: ignore[overload-overlap]
        self, prompt: str | Sequence[int] | Messages, **options: Unpack[GivenParams]
    ) -> Result: ...
    @overload
    async def agenerate(
        self, prompt: Sequence[str | Sequence[int] | Messages], **options: Unpack[GivenParams]
    ) -> list[Result]: ...
    @overload
    async def agenerate(self, prompt: Any, **options: Unpack[GivenParams]) -> Any: ...
    async def agenerate(
        self, prompt: Prompt, **options: Unpack[GivenParams]
    ) -> Result | list[Result]:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        await self._delivery.aread_all(readers := await self._areaders(prompt, options))
        return _results(prompt, readers)

    def chat(self, messages: Messages, **options: Unpack[GivenParams]) -> Result:
        """Answer a conversation, through the checkpoint's chat template."""
        if not (
            isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping)
        ):
            raise ArgumentError('chat takes messages such as [{"role": "user", "content": "Hi"}].')
        return self.generate(messages, **options)

    def stream(self, prompt: Prompt, **options: Unpack[GivenParams]) -> Stream[Chunk, None, None]:
        """Yield a chunk for each new token. Leaving the loop early cancels the request."""
        return self._delivery.stream(*self._readers(prompt, options, streamed=True))

    async def astream(
        self, prompt: Prompt, **options: Unpack[GivenParams]
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio."""
        readers = await self._areaders(prompt, options, streamed=True)
        async with aclosing(self._delivery.astream(*readers)) as chunks:
            async for chunk in chunks:
                yield chunk

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that a prompt runs as. One that is too long is refused."""
        return self._tokenizer.encode(prompt)

    def token_bytes(self, token_id: int) -> bytes:
        """One token's UTF-8, which may be part of a character. A special token gives its name."""
        last = self._vocabulary - 1
        return self._tokenizer.token_bytes(whole_number("A token id", token_id, 0, last))

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The logits after each token of one prompt, as float32 [tokens, vocabulary]."""
        self._turns.check_open()
        request = Request(self._tokenizer.encode(prompt), SamplingParams(), limit=0, scoring=True)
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

    async def _areaders(
        self, prompt: Prompt, given: GivenParams, streamed: bool = False
    ) -> list[Reader]:
        """Tokenizing takes longer than a step, so it is kept out of the event loop."""
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            return self._readers(prompt, given, streamed)
        return await asyncio.to_thread(self._readers, prompt, given, streamed)

    def _readers(self, prompt: Prompt, given: GivenParams, streamed: bool = False) -> list[Reader]:
        started = time.perf_counter()
        self._turns.check_open()
        options = SamplingParams.resolve(given, self._defaults, self._vocabulary)
        stop_ids = options.stop_token_ids | self._tokenizer.special_ids(options.stop)
        readers, seeded = [], given.get("seed") is not None
        for tokens in [self.encode(prompt)] if streamed else self._tokenizer.encode_all(prompt):
            seed = options.seed if seeded else secrets.randbits(64)
            limit = min(options.max_new_tokens, self.max_context - len(tokens))
            own = replace(options, seed=seed, stop_token_ids=stop_ids)
            request = Request(tokens, own, limit, streamed, seeded)
            readers.append(Reader(request, self._tokenizer, started))
        return readers


def _results(prompt: Prompt, readers: list[Reader]) -> Result | list[Result]:
    if not is_batch(prompt):
        return readers[0].result()
    if any(reader.error for reader in readers):
        raise BatchError([reader.error or reader.result() for reader in readers])
    return [reader.result() for reader in readers]
