"""From a prompt and its options to what the loop runs. The server does this in other processes."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from trtgen.core.sequence import Sequence
from trtgen.errors import ArgumentError, whole_number
from trtgen.inputs import infill
from trtgen.inputs.chat_template import ChatIds
from trtgen.inputs.messages import Chat, ChatOptions, check_conversation
from trtgen.inputs.tokenizer import Prompt, Tokenizer, has_options
from trtgen.models.conventions import Conventions
from trtgen.parsing.answer_grammar import STRUCTURE, answer_grammar
from trtgen.parsing.tools import Tools
from trtgen.sampling_params import GivenParams, SamplingParams
from trtgen.structured.compiler import GrammarCompiler
from trtgen.structured.grammar import answer_rule

MAX_N = 2**16


class PromptOptions(ChatOptions, total=False):
    """The options that shape a prompt."""

    suffix: str | None


class Options(GivenParams, PromptOptions, total=False):
    """All options of one answer. Besides these, `n` asks for several."""


class ModelInfo(NamedTuple):
    """All that a process without the device needs to know of a loaded model."""

    conventions: Conventions
    vocabulary: int
    max_context: int
    max_batch: int

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.conventions, self.vocabulary, self.max_context)


class Input(NamedTuple):
    """The first fields of a Sequence. Unlike that, it is cheap to send to another process."""

    prompt: list[int]
    params: SamplingParams
    limit: int
    streamed: bool
    repeatable: bool

    @classmethod
    def of(cls, sequence: Sequence) -> "Input":
        return cls._make(getattr(sequence, name) for name in cls._fields)

    def sequence(self) -> Sequence:
        return Sequence(*self)


class InputProcessor:
    def __init__(self, model: ModelInfo, disposable: bool = False) -> None:
        self.model, self.tokenizer = model, model.tokenizer()
        self.grammars = GrammarCompiler(model.conventions, model.vocabulary, disposable)

    def process(self, prompt: Prompt, given: Mapping[str, Any], streamed: bool) -> list[Input]:
        """`n` for each prompt of a batch. With a seed, they get that seed and those after it."""
        shared, inputs = None, []
        prompts = [prompt] if streamed else self.tokenizer.prompts_in(prompt)
        for item in prompts:
            item, options = own_options(item, given)
            if options is given:
                params = shared = shared or self._params(given)
            else:
                params = self._params(options)
            inputs += self._inputs(item, options, params, streamed)
        if not prompts:
            self._params(given)  # a bad option is refused all the same
        return inputs

    def encode(self, prompt: Prompt, given: Mapping[str, Any]) -> tuple[list[int], Chat]:
        if (suffix := _suffix(given)) is not None:
            prompt = infill.infill_prompt(prompt, suffix, self.tokenizer.added)
        chat = Chat.of(given)
        tokens = self.tokenizer.encode(prompt, chat)
        if chat != Chat() and not isinstance(tokens, ChatIds):
            name = next(name for name in ChatOptions.__annotations__ if given.get(name) is not None)
            raise ArgumentError(f"{name} needs chat messages as the prompt.")
        return tokens, chat

    def _params(self, given: Mapping[str, Any]) -> SamplingParams:
        tokenizer, others = self.tokenizer, {"n", *PromptOptions.__annotations__}
        sampling = {name: value for name, value in given.items() if name not in others}
        params = SamplingParams.resolve(sampling, tokenizer.generation, self.model.vocabulary)
        ends = tokenizer.special_ids(params.stop)
        if _suffix(given) is not None and not params.ignore_eos:
            ends |= {tokenizer.added[name] for name in infill.ENDS if name in tokenizer.added}
        return replace(params, stop_token_ids=params.stop_token_ids | ends) if ends else params

    def _inputs(
        self, prompt: Prompt, given: Mapping[str, Any], params: SamplingParams, streamed: bool
    ) -> list[Input]:
        n = 1 if given.get("n") is None else whole_number("n", given["n"], 1, MAX_N)
        tokens, chat = self.encode(prompt, given)
        if isinstance(tokens, ChatIds) and (tokens.answer or chat.tools):
            params = self._for_parsing(tokens, chat.tools, params)
        else:
            params = self.grammars.constrain(params, self.tokenizer)
        limit = min(params.max_new_tokens, self.model.max_context - len(tokens))
        if not params.temperature:  # no seed is used
            return [Input(tokens, params, limit, streamed, False)] * n
        seeded = given.get("seed") is not None
        seeds = ((params.seed + k) % 2**64 if seeded else secrets.randbits(64) for k in range(n))
        return [Input(tokens, replace(params, seed=s), limit, streamed, seeded) for s in seeds]

    def _for_parsing(
        self, tokens: ChatIds, tools: Tools | None, params: SamplingParams
    ) -> SamplingParams:
        """Tell the prompt how its answer is parsed, and fit the options to that."""
        structure = None if tools and tools.required else answer_rule(STRUCTURE, params)
        enforced = bool(structure or (tools and tools.enforced))
        answer = tokens.answer = self.tokenizer.formats.answer(tokens.answer, tools, enforced)
        markers = {token for token, name in answer.tokens.items() if name in params.stop}
        params = replace(params, stop_token_ids=params.stop_token_ids | markers)
        lark = answer_grammar(answer, tools, structure) if enforced else None
        if structure or markers or not lark:
            return self.grammars.constrain(params, self.tokenizer, lark)
        # Stop strings are sought only in the text, so they cannot cut a call short.
        constrained = self.grammars.constrain(replace(params, stop=()), self.tokenizer, lark)
        return replace(constrained, stop=params.stop)


def _suffix(given: Mapping[str, Any]) -> Any:
    return None if isinstance(suffix := given.get("suffix"), str) and not suffix else suffix


def own_options(item: Prompt, shared: Mapping[str, Any]) -> tuple[Prompt, Mapping[str, Any]]:
    """An item's prompt, and its own options over the `shared` ones."""
    if not has_options(item):
        return item, shared
    if "prompt" in item and "messages" in item:
        raise ArgumentError('A prompt with options has either "prompt" or "messages", not both.')
    if "messages" in item:
        check_conversation(item["messages"])
    own = {k: v for k, v in item.items() if k not in ("prompt", "messages") and v is not None}
    return item.get("prompt", item.get("messages")), {**shared, **own} if own else shared
