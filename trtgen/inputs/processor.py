"""Turning a prompt and its options into requests. The server does this in worker processes."""

import secrets
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from trtgen.errors import ArgumentError, whole_number
from trtgen.executor.limits import MIN_ROWS
from trtgen.inputs import infill
from trtgen.inputs.chat_template import ChatIds
from trtgen.inputs.messages import Chat, ChatOptions, check_conversation
from trtgen.inputs.tokenizer import Prompt, Tokenizer, has_options
from trtgen.models.conventions import Conventions
from trtgen.models.encoders.crop import Crop
from trtgen.parsing.answer_format import AnswerFormat
from trtgen.parsing.answer_grammar import STRUCTURE, answer_grammar
from trtgen.parsing.detokenizer import Detokenizer
from trtgen.parsing.output_processor import OutputProcessor
from trtgen.parsing.parser import AnswerParser
from trtgen.parsing.reasoning_syntax import reasoning_syntax
from trtgen.parsing.tools import Tools
from trtgen.request import Request
from trtgen.sampling_params import GivenParams, SamplingParams
from trtgen.structured.compiler import GrammarCompiler
from trtgen.structured.grammar import answer_rule
from trtgen.structured.validation import AnswerSchemas, answer_schemas

MAX_N = 2**16


class PromptOptions(ChatOptions, total=False):
    """The options that shape a prompt."""

    suffix: str | None


class Options(GivenParams, PromptOptions, total=False):
    """All options of one answer. Besides these, `n` asks for several answers."""


class ModelInfo(NamedTuple):
    """All that a process without the device needs to know of a loaded model."""

    conventions: Conventions
    vocabulary: int
    max_context: int
    max_batch: int
    adapters: tuple[str, ...] = ()  # The names of a server's LoRA adapters.

    def tokenizer(self, opens_files: bool = False) -> Tokenizer:
        return Tokenizer(self.conventions, self.vocabulary, self.max_context, opens_files)


class Input(NamedTuple):
    """A request for the core, and what is needed to read its outputs. It can be pickled."""

    request: Request
    is_chat: bool = False  # The answer is a text of its own, and does not continue the prompt.
    answer: AnswerFormat | None = None  # How to parse a chat's answer, unless it is plain text.
    schemas: AnswerSchemas | None = None  # What the finished answer is validated against.

    @property
    def prompt(self) -> list[int]:
        return self.request.prompt

    @property
    def params(self) -> SamplingParams:
        return self.request.params

    def detokenizer(self, tokenizer: Tokenizer) -> Detokenizer:
        # A chat's answer may be tidied, which could break a grammar or put a bad word together.
        may_tidy = self.is_chat and not self.params.always_masked
        return tokenizer.detokenizer(ChatIds() if may_tidy else self.prompt)

    def output_processor(self, tokenizer: Tokenizer, started: float) -> OutputProcessor:
        parser = AnswerParser(self.answer) if self.answer else None
        return OutputProcessor(
            self.request, self.detokenizer(tokenizer), parser, started, self.schemas
        )


class InputProcessor:
    """Checks prompts and their options, and turns them into requests.

    `disposable` says that this process may be killed if a grammar takes too long to compile.

    `opens_files` lets a prompt name an image by its path, which a server must not allow.
    """

    def __init__(
        self, model: ModelInfo, disposable: bool = False, opens_files: bool = False
    ) -> None:
        self.model = model
        self.tokenizer = model.tokenizer(opens_files)
        self.grammars = GrammarCompiler(model.conventions, model.vocabulary, disposable)

    def process(
        self, prompt: Prompt, given: Mapping[str, Any], streamed: bool, client: str = ""
    ) -> list[Input]:
        """Return `n` inputs for each prompt of a batch. A stream takes only one prompt."""
        prompts = [prompt] if streamed else self.tokenizer.prompts_in(prompt)
        if not prompts:
            self._params(given)  # A bad option is refused all the same.
        shared_params = None
        inputs: list[Input] = []
        for item in prompts:
            item, options = own_options(item, given)
            if options is given:
                params = shared_params = shared_params or self._params(given)
            else:
                params = self._params(options)
            inputs += self._inputs(item, options, params, streamed, client)
        return inputs

    def encode(self, prompt: Prompt, given: Mapping[str, Any]) -> tuple[list[int], Chat]:
        """Return the prompt's token ids, and the chat options that shaped them."""
        suffix = _suffix(given)
        if suffix is not None:
            prompt = infill.infill_prompt(prompt, suffix, self.tokenizer.added)
        chat = Chat.of(given)
        tokens = self.tokenizer.encode(prompt, chat, given.get("cache_salt"))
        if chat != Chat() and not isinstance(tokens, ChatIds):
            name = next(name for name in ChatOptions.__annotations__ if given.get(name) is not None)
            raise ArgumentError(f"{name} needs chat messages as the prompt.")
        return tokens, chat

    def crops_of(self, tokens: list[int], needs_every_row: bool) -> tuple[Crop, ...]:
        """Return a prompt's images. Refuse to score one whose rows of logits do not fit a step."""
        encoder = self.model.conventions.encoder
        crops = tokens.crops if isinstance(tokens, ChatIds) else ()
        if not crops:
            return ()
        if encoder is None:
            raise ArgumentError(
                f"The prompt has an image, and {self.model.conventions.without_encoder}."
            )
        if any(set(tokens[crop.start : crop.end]) != {encoder.image_token} for crop in crops):
            raise ArgumentError("These token ids were changed after their images were placed.")
        largest = max(crop.num_tokens for crop in crops)
        if (
            needs_every_row
            and encoder.unsplit_tokens
            and largest > max(MIN_ROWS, self.model.max_batch)
        ):
            raise ArgumentError(
                f"This model reads an image's {largest} tokens in one step, so their logits or "
                f"prompt_logprobs need max_batch={largest} or more."
            )
        return crops

    def _params(self, given: Mapping[str, Any]) -> SamplingParams:
        """Check the sampling options, and add the stop tokens that only the tokenizer knows."""
        tokenizer = self.tokenizer
        others = {"n", *PromptOptions.__annotations__}
        sampling = {name: value for name, value in given.items() if name not in others}
        params = SamplingParams.resolve(sampling, tokenizer.generation, self.model.vocabulary)
        ends = tokenizer.special_ids(params.stop)
        if _suffix(given) is not None and not params.ignore_eos:
            ends |= {tokenizer.added[name] for name in infill.ENDS if name in tokenizer.added}
        return replace(params, stop_token_ids=params.stop_token_ids | ends) if ends else params

    def _inputs(
        self,
        prompt: Prompt,
        given: Mapping[str, Any],
        params: SamplingParams,
        streamed: bool,
        client: str,
    ) -> Iterator[Input]:
        n = 1 if given.get("n") is None else whole_number("n", given["n"], 1, MAX_N)
        tokens, chat = self.encode(prompt, given)
        is_chat = isinstance(tokens, ChatIds)
        answer = tokens.answer if isinstance(tokens, ChatIds) else None
        schemas = _schemas(params, chat.tools)
        if answer or chat.tools:
            params, answer = self._for_parsing(answer, chat.tools, params)
        else:
            params = self.grammars.constrain(params, self.tokenizer)
        params = _within(params, self.model.max_context - len(tokens))
        if params.max_reasoning_tokens is not None:
            if not is_chat:
                raise ArgumentError("max_reasoning_tokens needs chat messages as the prompt.")
            params = self._with_reasoning_limit(params, params.max_reasoning_tokens, answer)

        crops = self.crops_of(tokens, needs_every_row=params.prompt_logprobs is not None)
        tokens = list(tokens)
        is_seeded = bool(params.temperature) and given.get("seed") is not None
        if is_seeded:
            seeds = mixed_seeds(params.seed, tokens, crops, n)
            each_params = [replace(params, seed=seed) for seed in seeds]
        elif params.temperature:
            each_params = [replace(params, seed=secrets.randbits(64)) for _ in range(n)]
        else:
            each_params = [params] * n
        for own in each_params:
            request = Request(
                prompt=tokens,
                params=own,
                crops=crops,
                streamed=streamed,
                repeatable=is_seeded,
                client=client,
            )
            yield Input(request, is_chat, answer, schemas)

    def _with_reasoning_limit(
        self, params: SamplingParams, limit: int, answer: AnswerFormat | None
    ) -> SamplingParams:
        """Describe the answer's reasoning to the masks, or drop a limit that it cannot reach."""
        if answer is None or limit >= params.max_new_tokens:
            return replace(params, max_reasoning_tokens=None)
        tokenize = partial(self.tokenizer.split, add_special_tokens=False)
        return replace(params, reasoning_syntax=reasoning_syntax(answer, tokenize))

    def _for_parsing(
        self, answer: AnswerFormat | None, tools: Tools | None, params: SamplingParams
    ) -> tuple[SamplingParams, AnswerFormat]:
        """Choose how a chat's answer is parsed, and fit the stop tokens and the grammar to that."""
        structure = None if tools and tools.required else answer_rule(STRUCTURE, params)
        answer = self.tokenizer.formats.complete(answer, tools, has_structure=bool(structure))
        markers = {token for token, name in answer.marker_tokens.items() if name in params.stop}
        params = replace(params, stop_token_ids=params.stop_token_ids | markers)
        lark = answer_grammar(answer, tools, structure) if answer.has_grammar else None
        if structure or markers or not lark:
            return self.grammars.constrain(params, self.tokenizer, lark), answer
        # Stop strings are sought only in the text, so they cannot cut a call short.
        constrained = self.grammars.constrain(replace(params, stop=()), self.tokenizer, lark)
        return replace(constrained, stop=params.stop), answer


def own_options(item: Prompt, shared: Mapping[str, Any]) -> tuple[Prompt, Mapping[str, Any]]:
    """Split an item such as {"prompt": "a", "seed": 1}. Its own options win over `shared`."""
    if not has_options(item):
        return item, shared
    if "prompt" in item and "messages" in item:
        raise ArgumentError('A prompt with options has either "prompt" or "messages", not both.')
    if "messages" in item:
        check_conversation(item["messages"])
    own = {k: v for k, v in item.items() if k not in ("prompt", "messages") and v is not None}
    options = {**shared, **own} if own else shared
    return item.get("prompt", item.get("messages")), options


def _suffix(given: Mapping[str, Any]) -> Any:
    """Return the option `suffix`. An empty one counts as none."""
    suffix = given.get("suffix")
    return None if isinstance(suffix, str) and not suffix else suffix


def _schemas(params: SamplingParams, tools: Tools | None) -> AnswerSchemas | None:
    enforced = [tool for tool in tools.allowed if tools.enforces_schema(tool)] if tools else []
    return answer_schemas(params.json_schema, {tool.name: tool.parameters for tool in enforced})


def _within(params: SamplingParams, room: int) -> SamplingParams:
    """Cut the numbers of new tokens to what the context leaves. They then also fit in a message."""
    if max(params.max_new_tokens, params.min_new_tokens) <= room:
        return params
    return replace(
        params,
        max_new_tokens=min(params.max_new_tokens, room),
        min_new_tokens=min(params.min_new_tokens, room),
        banned={token: min(count, room) for token, count in params.banned.items()},
    )


def mixed_seeds(seed: int, prompt: list[int], crops: tuple[Crop, ...], n: int) -> Iterator[int]:
    """Yield `seed` and the seeds after it, each hashed together with the prompt and its images.

    The sampler's noise depends only on its seed and the position. Without the hash, all prompts of
    one length would draw the same noise.
    """
    prompt_hash = blake2b(array("i", prompt).tobytes(), digest_size=8)
    for crop in crops:
        prompt_hash.update(crop.digest)
    for offset in range(n):
        mixed = prompt_hash.copy()
        mixed.update(((seed + offset) % 2**64).to_bytes(8))
        yield int.from_bytes(mixed.digest())
