"""The public `Generator`: it joins the input processor, the loop and the output processors."""

import time
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from collections.abc import Generator as Stream
from contextlib import ExitStack
from functools import partial
from os import PathLike
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from trtgen.adapters import Adapters, require_adapters
from trtgen.config import LoadConfig, LoadSettings
from trtgen.core.loop import Loop
from trtgen.core.streams import Job, Streams
from trtgen.engine.adapter import LoraAdapter
from trtgen.engine.locations import Location
from trtgen.errors import ArgumentError, BatchError, TrtgenError, whole_number
from trtgen.executor.devices import choose_gpu
from trtgen.inputs.chat_template import ChatIds
from trtgen.inputs.processor import InputProcessor, ModelInfo, Options, PromptOptions, own_options
from trtgen.inputs.tokenizer import Messages, Prompt, is_batch
from trtgen.live_weights import LiveWeights
from trtgen.loading import Loader
from trtgen.models.conventions import read_template
from trtgen.models.state_dict import NamedTensors
from trtgen.option_values import CONSTRAINTS
from trtgen.outputs import Chunk, Result
from trtgen.parsing.logits_collector import LogitsCollector
from trtgen.parsing.output_processor import OutputProcessor
from trtgen.reporting import traced
from trtgen.request import Request
from trtgen.sampling_params import SamplingParams

Single = str | Sequence[int] | Messages
Batch = Sequence[Single | Mapping[str, Any]]


class Generator:
    """Generates text from an engine. Threads and asyncio tasks may share one.

    `engine` is an engine folder, or a hub id or checkpoint folder, whose engine is built on first
    use. `device` is "auto", "cpu", "cuda" or "cuda:N". With `wait="sleep"` the host sleeps while
    the GPU works, which frees most of a core and makes the gaps between tokens less even.

    `max_context` bounds a prompt and its answer together, and `max_batch` the requests that run at
    once. `kv_cache_memory` is bytes, or a share of the free memory, and `kv_cache_dtype="int8"` or
    "fp8" fits nearly twice the tokens in it. `dtype` and `quantize` choose the engine of a
    checkpoint, as in `build`.

    `gap_budget` is the most seconds that new prompts add to a step of a running stream, by default
    one step. `reuse_cache` is prefix caching: a prompt takes over what it shares with earlier ones.

    `speculate` is "ngram", or a smaller model with the same tokenizer. Steps then verify several
    draft tokens at once, where that pays. Only rounding differs, and tokens come in bursts.
    `num_draft_tokens` fixes their number, which otherwise follows the batch and the acceptance.

    `images=False` leaves a model's vision encoder out, and `images=True` insists on it.

    `adapters` maps names to LoRA adapters, which a request picks with the option `adapter`. The
    device holds `max_adapters` of them at once, each of a rank up to `max_adapter_rank`.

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
        loaded = Loader(gpu, config).load(engine)
        executor = loaded.executor
        self.device = executor.device
        self.max_context = executor.limits.max_context
        self.max_batch = executor.limits.max_batch
        self._vocabulary = executor.vocabulary
        self._adapters = loaded.adapters
        self._loop = Loop(executor, config.gap_budget, config.reuse_cache)
        self._streams = Streams(self._loop, spins=gpu is not None and config.wait == "spin")
        self._live_weights = LiveWeights(self._loop, loaded.manifest)

        # An open stream holds `_streams`, so the device lives on until the stream is done.
        cleanup = ExitStack()
        cleanup.callback(self._loop.close)
        self._finalizer = weakref.finalize(self._streams, cleanup.close)

        if self._adapters and (slots := self._loop.scheduler.adapters):
            slots.preload(map(self._adapters.find, self._adapters))

        conventions = loaded.conventions.with_template(template)
        model = ModelInfo(conventions, self._vocabulary, self.max_context, self.max_batch)
        self._inputs = InputProcessor(model, opens_files=True)
        self._tokenizer = self._inputs.tokenizer
        cleanup.callback(self._inputs.grammars.close)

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
        readers = list(self._streams.run(self._make_jobs(prompt, options)))
        return _results(prompt, options, readers)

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
        jobs = await self._amake_jobs(prompt, options)
        await self._streams.arun(jobs)
        return _results(prompt, options, [job.reader for job in jobs])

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
        (job,) = self._make_jobs(prompt, options, streamed=True)
        return self._streams.stream(job)

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio."""
        return self._streams.astream(partial(self._amake_jobs, prompt, options, streamed=True))

    def encode(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> list[int]:
        """Return the token ids that a prompt runs as. A prompt that is too long is refused."""
        if unknown := options.keys() - PromptOptions.__annotations__:
            raise ArgumentError(f"encode takes no option {min(unknown)}.")
        return self._inputs.encode(*own_options(prompt, options))[0]

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's UTF-8, which may be part of a character, or a special token's name."""
        last = self._vocabulary - 1
        return self._tokenizer.token_bytes(whole_number("A token id", token_id, 0, last))

    def logits(self, prompt: Prompt, *, adapter: str | None = None) -> NDArray[np.float32]:
        """Return the logits after each token of one prompt, as float32 [tokens, vocabulary]."""
        self._loop.check_open()
        tokens = self._tokenizer.encode(prompt)
        request = Request(
            prompt=list(tokens),
            crops=self._inputs.crops_of(tokens, needs_every_row=True),
            params=SamplingParams(max_new_tokens=0),
            returns_logits=True,
        )
        job = Job(LogitsCollector(request, self._vocabulary), adapter=self._find_adapter(adapter))
        (collector,) = self._streams.run([job])
        return collector.result()

    def update_weights(self, tensors: NamedTensors) -> None:
        """Replace weights in place, from a state dict or from pairs of a name and a tensor.

        The names are those of transformers, and the tensors are from torch or NumPy, on any device.
        Running requests finish first, with the old weights. A refused tensor changes nothing.
        """
        self._live_weights.update(tensors)

    def sleep(self) -> None:
        """Finish the running requests, and free the device's memory until `wake`."""
        self._live_weights.sleep()

    def wake(self) -> None:
        """Take the memory back after `sleep`. If too little is free, this can be tried again."""
        self._live_weights.wake()

    @property
    def adapters(self) -> list[str]:
        """The names of the loaded LoRA adapters."""
        return list(self._adapters or ())

    def load_adapter(self, name: str, source: str | PathLike[str]) -> None:
        """Read a LoRA adapter from a folder or a hub id. It replaces any adapter of that name.

        Requests that were made before keep the adapter that they had.
        """
        self._loop.check_not_closed()
        require_adapters(self._adapters).load(name, source)

    def unload_adapter(self, name: str) -> None:
        """Forget a LoRA adapter. Requests that were made before finish with it."""
        require_adapters(self._adapters).unload(name)

    def close(self) -> None:
        """Free the device. Requests that are still running end with an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _find_adapter(self, name: str | None) -> LoraAdapter | None:
        return None if name is None else require_adapters(self._adapters).find(name)

    async def _amake_jobs(
        self, prompt: Prompt, given: Mapping[str, Any], streamed: bool = False
    ) -> list[Job[OutputProcessor]]:
        """Make the jobs in a thread, as tokenizing and compiling take longer than a step."""
        compiles = not given.keys().isdisjoint([*CONSTRAINTS, "bad_words"])
        is_token_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        if is_token_ids and not compiles:
            return self._make_jobs(prompt, given, streamed)
        return await self._streams.async_loop.to_thread(self._make_jobs, prompt, given, streamed)

    def _make_jobs(
        self, prompt: Prompt, given: Mapping[str, Any], streamed: bool = False
    ) -> list[Job[OutputProcessor]]:
        """Check and tokenize a call's prompts. Return a job for each answer."""
        started = time.perf_counter()
        self._loop.check_open()
        inputs = self._inputs.process(prompt, given, streamed)
        if streamed and len(inputs) > 1:
            raise ArgumentError("A stream has one answer. Pass n to generate.")
        if streamed and inputs[0].request.params.prompt_logprobs is not None:
            raise ArgumentError("A stream has no place for prompt_logprobs. Use generate.")
        return [
            Job(
                reader=each.output_processor(self._tokenizer, started),
                guide=self._inputs.grammars.guide(each.request.params),
                sandbox=self._inputs.grammars.sandbox,
                adapter=self._find_adapter(each.request.params.adapter),
            )
            for each in inputs
        ]


def core_of(generator: Generator) -> tuple[Loop, ModelInfo]:
    """Return a generator's loop, for the server, whose inputs and outputs are made elsewhere."""
    return generator._loop, generator._inputs.model


def adapters_of(generator: Generator) -> Adapters | None:
    return generator._adapters


def check_prompt(generator: Generator, prompt: Prompt, options: Mapping[str, Any]) -> list[int]:
    """Return one prompt's token ids, or raise the error that `generate` would raise for it."""
    first = generator._inputs.process(prompt, options, streamed=False)[0]
    generator._find_adapter(first.params.adapter)
    tokens = first.request.prompt
    return ChatIds(tokens, first.answer, first.request.crops) if first.is_chat else tokens


def outcomes_of(generator: Generator, prompts: Iterable[Prompt]) -> Iterator[Result | TrtgenError]:
    """Run any number of prompts, and yield each one's result or error in order, once it is in."""
    jobs = (job for prompt in prompts for job in generator._make_jobs(prompt, {}))
    return (reader.error or reader.result() for reader in generator._streams.run(jobs))


def _results(
    prompt: Prompt, options: Mapping[str, Any], readers: list[OutputProcessor]
) -> Result | list[Result]:
    _, options = own_options(prompt, options)
    if not is_batch(prompt) and options.get("n") is None:
        return readers[0].result()
    if any(reader.error for reader in readers):
        raise BatchError([reader.error or reader.result() for reader in readers])
    return [reader.result() for reader in readers]
