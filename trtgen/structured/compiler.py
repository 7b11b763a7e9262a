"""Checking and compiling grammars and bad words, for one tokenizer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Protocol

from trtgen.errors import ArgumentError
from trtgen.models.conventions import Conventions
from trtgen.option_values import CONSTRAINTS
from trtgen.sampling_params import SamplingParams
from trtgen.structured.bad_words import BadWords
from trtgen.structured.grammar import answer_rule
from trtgen.structured.guide import Guide
from trtgen.structured.limits import MAX_COMPILE_SECONDS, MAX_GRAMMAR_LENGTH
from trtgen.structured.matchers import CompiledGrammar
from trtgen.structured.reasoning_limit import ReasoningLimit
from trtgen.structured.sandbox import Sandbox
from trtgen.structured.vocabulary import Vocabulary

NUM_CACHED = 64  # This many grammars are cached, and as many lists of bad words.
FOREVER = 2**30  # A number of tokens that no answer reaches.


class EndTokens(Protocol):
    """What a model's tokenizer knows about the ways in which an answer ends."""

    @property
    def generation(self) -> Mapping[str, Any]: ...

    def special_ids(self, texts: Sequence[str]) -> set[int]: ...


class GrammarCompiler:
    """Compiles grammars in the background, so that other threads keep running.

    A new grammar is first tried in the `sandbox`, unless this process is `disposable`. A disposable
    process must be ended once `stuck` is set, as a thread is then compiling past the time limit.
    """

    def __init__(self, conventions: Conventions, vocabulary: int, disposable: bool = False) -> None:
        self.sandbox = Sandbox()
        self.stuck = False
        self._tokenizer_json = conventions.tokenizer
        self._vocabulary_size = vocabulary
        self._disposable = disposable
        self._compiles_in_time = lru_cache(NUM_CACHED)(self.sandbox.compiles_in_time)
        self._grammar = lru_cache(NUM_CACHED)(
            lambda lark: CompiledGrammar(self._vocabulary.tokenizer, lark)
        )
        self._bad_words = lru_cache(NUM_CACHED)(
            lambda words: BadWords(words, self._vocabulary.token_texts)
        )

    def prepare(self) -> None:
        """Read the tokenizer now, rather than for the first request that needs it."""
        self._bad_words(())

    def close(self) -> None:
        self.sandbox.close()

    def constrain(
        self, params: SamplingParams, tokenizer: EndTokens, lark: str | None = None
    ) -> SamplingParams:
        """Return `params` with a checked `grammar`: `lark`, or else that of their own constraint.

        No other option can then end an answer with "stop" where the grammar does not.
        """
        if params.bad_words:
            self._bad_words(params.bad_words)
        lark = lark or answer_rule("start", params)
        if lark is None:
            return params
        given = [name for name in CONSTRAINTS if getattr(params, name) not in (None, ())]
        option = given[0] if given else "tool schema"
        self._check(option, lark)

        stored_stops = tokenizer.generation.get("stop_strings", ())
        if any(not (stop in stored_stops or tokenizer.special_ids([stop])) for stop in params.stop):
            raise ArgumentError(
                f"stop cannot go with a {option}, as it could cut the answer short."
            )
        stop_ids = params.stop_token_ids.union(tokenizer.special_ids(params.stop))
        # An ignored end token is banned, so it comes only when the mask allows nothing else.
        eos_ids = tokenizer.generation["eos_token_id"] if params.ignore_eos else ()
        ignored = {t: FOREVER for t in set(eos_ids) - stop_ids if t < self._vocabulary_size}
        if not (stop_ids or ignored):
            raise ArgumentError(f"A {option} needs an end token. Pass one as stop_token_ids.")
        return replace(
            params,
            json_schema=None,
            regex=None,
            choices=(),
            grammar=lark,
            stop=(),
            stop_token_ids=stop_ids.union(ignored),
            banned={**params.banned, **ignored},
        )

    def guide(self, params: SamplingParams) -> Guide | None:
        """Return the guide for one sequence, whose `params` come from `constrain`."""
        if not params.masked:
            return None
        shared = None
        if params.grammar is not None:
            shared = self._grammar(params.grammar).matcher_with_room()
        bad_words = self._bad_words(params.bad_words) if params.bad_words else None
        limit = ReasoningLimit.of(params, self._vocabulary.tokenizer.decode_bytes)
        return Guide(self._vocabulary, shared, bad_words, params.stop_token_ids, limit)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer_json, self._vocabulary_size)

    def _check(self, option: str, lark: str) -> None:
        """Compile a grammar, and refuse it in the name of the `option` that it came from."""
        if len(lark) > MAX_GRAMMAR_LENGTH:
            raise ArgumentError(
                f"The {option} has {len(lark)} characters, and at most {MAX_GRAMMAR_LENGTH} are "
                "allowed."
            )
        too_slow = f"The {option} takes over {MAX_COMPILE_SECONDS} s to compile."
        if not (self._disposable or self._compiles_in_time(lark)):
            raise ArgumentError(too_slow)
        try:
            matcher = self._grammar(lark).matchers[0].compiled.result(MAX_COMPILE_SECONDS)
        except TimeoutError:
            self.stuck = True
            raise ArgumentError(too_slow) from None
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if problems:
            raise ArgumentError(f"The {option} cannot be enforced: {_reword(problems[0], option)}")


def _reword(problem: str, option: str) -> str:
    """Shorten llguidance's message, and drop its quotes of Lark that the caller has not written."""
    if option != "grammar":
        problem = re.sub(r"^at \d+\(\d+\): |\n +\d+ \| .*", "", problem, flags=re.DOTALL)
    problem = problem.replace("failed to compile JSON schema: ", "")
    problem = problem.replace("NoExtensionBias", "it allows no text.")
    problem = problem.removesuffix("<non-verbose/>").strip()
    return problem if len(problem) < 800 else f"{problem[:400]} ... {problem[-400:]}"
