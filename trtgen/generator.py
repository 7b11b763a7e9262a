"""The public object."""

import asyncio
import time
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from collections.abc import Generator as Stream
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from trtgen.config import LoadConfig, LoadSettings
from trtgen.core.loop import Loop
from trtgen.core.sequence import Sequence as Request
from trtgen.core.streams import Streams
from trtgen.engine.locations import Location
from trtgen.errors import ArgumentError, BatchError, TrtgenError, whole_number
from trtgen.executor.devices import choose_gpu
from trtgen.inputs.processor import InputProcessor, ModelInfo, Options, PromptOptions, own_options
from trtgen.inputs.tokenizer import Messages, Prompt, is_batch
from trtgen.loading import Loader
from trtgen.models.conventions import read_template
from trtgen.outputs import Chunk, Result
from trtgen.parsing.output_processor import OutputQueue, not_finite
from trtgen.reporting import traced
from trtgen.sampling_params import STRUCTURES, SamplingParams

Single = str | Sequence[int] | Messages
Batch = Sequence[Single | Mapping[str, Any]]


class Generator:
    """Generates text from an engine. Threads and asyncio tasks may share one.

    `engine` is an engine folder, or a hub id or checkpoint folder, whose engine is built on first
    use. `device` is "auto", "cpu", "cuda" or "cuda:N". With `wait="sleep"` the host sleeps while
    the GPU works, which frees most of a core and makes the gaps between tokens less even.

    `max_context` bounds a prompt and its answer together, and `max_batch` the requests that run at
    once. `kv_cache_memory` is bytes, or a share of the free memory. `dtype` and `quantize` choose
    the engine of a checkpoint, as in `build`.

    `gap_budget` is the most seconds that new prompts add to a step of a running stream, by default
    one step. `reuse_cache` is prefix caching: a prompt takes over what it shares with earlier ones.

    `speculate` is "ngram", or a smaller model with the same tokenizer. Steps then verify several
    draft tokens at once, where that pays. Only rounding differs, and tokens come in bursts.
    `num_draft_tokens` is the most draft tokens of a step.

    `chat_template` is a Jinja file that replaces the checkpoint's template.

    `engine` may also be your own export: an ONNX file, a plan file or an ICudaEngine. Only then
    `tokenizer` (a hub id, a folder or a transformers tokenizer) may be given.
    """

    @traced("load")
    def __init__(
        self,
        engine: Location | Any,
        device: str = "auto",
        **settings: Unpack[LoadSettings],
    ) -> None:
        config = LoadConfig(device=device, **settings)
        template = None if config.chat_template is None else read_template(config.chat_template)
        gpu = choose_gpu(device)
        conventions, executor, proposer = Loader(gpu, config).load(engine)
        self._loop = Loop(executor, proposer, config.gap_budget, config.reuse_cache)
        self._streams = Streams(self._loop, spins=gpu is not None and config.wait == "spin")
        # An open stream holds `_streams`, so it can outlive this object.
        self._finalizer = weakref.finalize(self._streams, (parts := ExitStack()).close)
        parts.callback(self._loop.close)
        self.device, self._vocabulary = executor.device, executor.vocabulary
        self.max_context, self.max_batch = executor.limits.max_context, executor.limits.max_batch
        conventions = conventions.with_template(template)
        model = ModelInfo(conventions, self._vocabulary, self.max_context, self.max_batch)
        self._inputs = InputProcessor(model)
        parts.callback(self._inputs.grammars.close)
        self._tokenizer = self._inputs.tokenizer

    @overload
    def generate(self, prompt: Any, *, n: int, **options: Unpack[Options]) -> list[Result]: ...
    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is a sequence of str
        self, prompt: Single, **options: Unpack[Options]
    ) -> Result: ...
    @overload
    def generate(self, prompt: Batch, **options: Unpack[Options]) -> list[Result]: ...
    @overload
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Any: ...
    def generate(self, prompt: Prompt, **options: Any) -> Result | list[Result]:
        """Continue a text or token ids. A list of prompts runs as a batch and gives a list.

        A prompt such as {"prompt": "a", "seed": 1} has options of its own. With `n`, each prompt
        gets that many results, all in one list.
        """
        self._streams.read_all(queues := self._queues(prompt, options))
        return _results(prompt, options, queues)

    @overload
    async def agenerate(
        self, prompt: Any, *, n: int, **options: Unpack[Options]
    ) -> list[Result]: ...
    @overload
    async def agenerate(  # type: ignore[overload-overlap]
        self, prompt: Single, **options: Unpack[Options]
    ) -> Result: ...
    @overload
    async def agenerate(self, prompt: Batch, **options: Unpack[Options]) -> list[Result]: ...
    @overload
    async def agenerate(self, prompt: Any, **options: Unpack[Options]) -> Any: ...
    async def agenerate(self, prompt: Prompt, **options: Any) -> Result | list[Result]:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        await self._streams.aread_all(queues := await self._aqueues(prompt, options))
        return _results(prompt, options, queues)

    @overload
    def chat(self, messages: Messages, *, n: int, **options: Unpack[Options]) -> list[Result]: ...
    @overload
    def chat(self, messages: Messages, **options: Unpack[Options]) -> Result: ...
    def chat(self, messages: Messages, **options: Any) -> Any:
        """Answer a conversation, through the checkpoint's chat template."""
        listed = isinstance(messages, list | tuple) and not is_batch(messages)
        if not (listed and isinstance(messages[0], Mapping)):
            raise ArgumentError('chat takes messages such as [{"role": "user", "content": "Hi"}].')
        return self.generate(messages, **options)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream[Chunk, None, None]:
        """Yield a chunk for each new token. Leaving the loop early cancels the request."""
        return self._streams.stream(*self._queues(prompt, options, streamed=True))

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio."""
        return self._streams.astream(partial(self._aqueues, prompt, options, streamed=True))

    def encode(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> list[int]:
        """The token ids that a prompt runs as. One that is too long is refused."""
        if unknown := options.keys() - PromptOptions.__annotations__:
            raise ArgumentError(f"encode takes no option {min(unknown)}.")
        return self._inputs.encode(*own_options(prompt, options))[0]

    def token_bytes(self, token_id: int) -> bytes:
        """One token's UTF-8, which may be part of a character. A special token gives its name."""
        last = self._vocabulary - 1
        return self._tokenizer.token_bytes(whole_number("A token id", token_id, 0, last))

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The logits after each token of one prompt, as float32 [tokens, vocabulary]."""
        self._loop.check_open()
        tokens = self._tokenizer.encode(prompt)
        logits = np.empty((len(tokens), self._vocabulary), np.float32)
        request = Request(tokens, SamplingParams(), limit=0, logits=logits)
        try:
            self._loop.submit(request)
            self._loop.wait_until(lambda: request.finished)
        finally:
            self._loop.cancel(request)
        if request.scored < len(tokens):
            raise not_finite(request.scored)
        return logits

    def close(self) -> None:
        """Free the device. Requests that are still running end with an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _aqueues(
        self, prompt: Prompt, given: Mapping[str, Any], streamed: bool = False
    ) -> list[OutputQueue]:
        """Tokenizing and compiling take longer than a step, so they stay out of the event loop."""
        compiles = not given.keys().isdisjoint([*STRUCTURES, "bad_words"])
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int) and not compiles:
            return self._queues(prompt, given, streamed)
        return await asyncio.to_thread(self._queues, prompt, given, streamed)

    def _queues(
        self, prompt: Prompt, given: Mapping[str, Any], streamed: bool = False
    ) -> list[OutputQueue]:
        started = time.perf_counter()
        self._loop.check_open()
        requests = [each.sequence() for each in self._inputs.process(prompt, given, streamed)]
        if streamed and len(requests) > 1:
            raise ArgumentError("A stream has one answer. Pass n to generate.")
        for request in requests:
            if streamed and request.params.prompt_logprobs is not None:
                raise ArgumentError("A stream has no place for prompt_logprobs. Use generate.")
            request.guide = self._inputs.grammars.guide(request.params)
        return [OutputQueue(request, self._tokenizer, started) for request in requests]


def core_of(generator: Generator) -> tuple[Loop, ModelInfo]:
    """For the server, which makes the inputs and reads the outputs in other processes."""
    return generator._loop, generator._inputs.model


def check_prompt(generator: Generator, prompt: Prompt, options: Mapping[str, Any]) -> list[int]:
    """For the commands: the ids of one prompt, unless `generate` would refuse it."""
    return generator._inputs.process(prompt, options, streamed=False)[0].prompt


def outcomes_of(generator: Generator, prompts: Iterable[Prompt]) -> Iterator[Result | TrtgenError]:
    """For the commands: `generate` for any number of prompts, with each outcome once it is in."""
    queues = (queue for prompt in prompts for queue in generator._queues(prompt, {}))
    return (queue.error or queue.result() for queue in generator._streams.in_order(queues))


def _results(
    prompt: Prompt, options: Mapping[str, Any], queues: list[OutputQueue]
) -> Result | list[Result]:
    if not is_batch(prompt) and own_options(prompt, options)[1].get("n") is None:
        return queues[0].result()
    if any(queue.error for queue in queues):
        raise BatchError([queue.error or queue.result() for queue in queues])
    return [queue.result() for queue in queues]
