"""Checking and compiling grammars and bad words, for one tokenizer."""

import re
import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakSet

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.inputs.tokenizer import Tokenizer
from trtgen.models.conventions import Conventions
from trtgen.sampling_params import STRUCTURES, SamplingParams
from trtgen.structured.bad_words import BadWords, Spellings
from trtgen.structured.grammar import answer_rule
from trtgen.structured.guide import RUN, Guide, mask_threads
from trtgen.structured.trial import STACK_BYTES, Trials

MAX_GRAMMAR = 2**18  # characters
MAX_SECONDS = 8
CACHED = 64  # grammars, and lists of bad words
FOREVER = 2**30  # tokens
# The copies of a matcher share a lock. So that threads can compute their masks at once, a grammar
# of up to so many characters is compiled again for each RUN of sequences that use it at once.
MAX_RECOMPILED = 2**14

# llguidance's defaults bound the work of compiling, and that of each mask.
LIMITS = LLParserLimits(verbose_errors=False)
# llguidance needs one end token. Each request has its own, so it gets one that no model has.
END = "<|end of the grammar|>"

_stack_size_lock = threading.Lock()


class Vocabulary(NamedTuple):
    tokenizer: LLTokenizer
    special: dict[str, int]  # the model's tokens that have no text


class GrammarCompiler:
    """Compiling lets other threads run. Reading the tokenizer, which happens once, does not.

    A `disposable` process needs no trials. It must be ended once the compiler is `stuck`.
    """

    def __init__(self, conventions: Conventions, vocabulary: int, disposable: bool = False) -> None:
        self._content, self._size = conventions.tokenizer, vocabulary
        self._trials, self._disposable = Trials(), disposable
        self._passes_trial = lru_cache(CACHED)(self._try)
        self.stuck = False  # a thread goes on with a grammar that has passed the time limit
        self._matcher = lru_cache(CACHED)(self._compile)
        self._recompiled = lru_cache(CACHED)(lambda lark, number: self._compile(lark))
        self._users = lru_cache(CACHED)(lambda _: [WeakSet[Guide]() for _ in range(mask_threads())])
        self._bad_words = lru_cache(CACHED)(lambda words: BadWords(words, self._spellings))

    def prepare(self) -> None:
        """Read the tokenizer now."""
        self._bad_words(())

    def close(self) -> None:
        self._trials.close()

    def constrain(
        self, params: SamplingParams, tokenizer: Tokenizer, lark: str | None = None
    ) -> SamplingParams:
        """`params` with a checked `grammar` for their structure, or else for `lark`, if any.

        No other option can then end an answer with "stop" where the grammar does not.
        """
        if params.bad_words:
            self._bad_words(params.bad_words)
        if (lark := lark or answer_rule("start", params)) is None:
            return params
        name = next((n for n in STRUCTURES if getattr(params, n) not in (None, ())), "tool schema")
        self._check(name, lark)

        stored = tokenizer.generation.get("stop_strings", ())
        if any(stop not in stored and not tokenizer.special_ids([stop]) for stop in params.stop):
            raise ArgumentError(f"stop cannot go with a {name}, as it could cut the answer short.")
        stop_ids = params.stop_token_ids | tokenizer.special_ids(params.stop)
        ends = tokenizer.generation["eos_token_id"] if params.ignore_eos else ()
        ignored = {token: FOREVER for token in {*ends} - stop_ids if token < self._size}
        if not (stop_ids or ignored):
            raise ArgumentError(f"A {name} needs an end token. Pass one as stop_token_ids.")
        return replace(
            params,
            json_schema=None,
            regex=None,
            choices=(),
            grammar=lark,
            stop=(),
            stop_token_ids=stop_ids.union(ignored),
            banned={**params.banned, **ignored},  # until the mask allows nothing else
        )

    def guide(self, params: SamplingParams) -> Guide | None:
        """For one sequence, whose `params` come from `constrain`."""
        if not params.masked:
            return None
        matcher, users = (None, WeakSet()) if params.grammar is None else self._copy(params.grammar)
        words = self._bad_words(params.bad_words) if params.bad_words else None
        end = self._vocabulary.tokenizer.eos_token
        users.add(guide := Guide(matcher, end, words, params.stop_token_ids, self._size))
        return guide

    def _copy(self, lark: str) -> tuple[LLMatcher, WeakSet[Guide]]:
        """The first that has room, as each one's masks are slow until it has met the like."""
        users = self._users(lark)
        number = min(range(len(users)), key=lambda n: len(users[n]) // RUN)
        again = number and len(lark) <= MAX_RECOMPILED
        matcher = self._recompiled(lark, number) if again else self._matcher(lark)
        return matcher.result(), users[number]

    def _check(self, name: str, lark: str) -> None:
        if len(lark) > MAX_GRAMMAR:
            raise ArgumentError(
                f"The {name} has {len(lark)} characters, and at most {MAX_GRAMMAR} are allowed."
            )
        too_slow = f"The {name} takes over {MAX_SECONDS} s to compile."
        if not (self._disposable or self._passes_trial(lark)):
            raise ArgumentError(too_slow)
        try:
            matcher = self._matcher(lark).result(MAX_SECONDS)
        except TimeoutError:
            self.stuck = True
            raise ArgumentError(too_slow) from None
        if problems := [*filter(None, [matcher.get_error()]), *matcher.get_grammar_warnings()]:
            raise ArgumentError(f"The {name} cannot be enforced: {_reworded(problems[0], name)}")

    def _try(self, lark: str) -> bool:
        try:
            self._trials.check(lark, MAX_SECONDS)
        except TimeoutError:
            return False
        except ChildProcessError:
            raise TrtgenError("The process that was trying this grammar died.") from None
        return True

    def _compile(self, lark: str) -> Future[LLMatcher]:
        """An exit waits for the thread: llguidance crashes if it returns while Python ends."""
        tokenizer, matcher = self._vocabulary.tokenizer, Future[LLMatcher]()

        def run() -> None:
            try:
                matcher.set_result(_new_matcher(tokenizer, lark))
            except BaseException as error:  # a panic in Rust is no Exception
                matcher.set_exception(error)

        with _stack_size_lock:
            usual = threading.stack_size(STACK_BYTES)
            try:
                threading.Thread(target=run, daemon=False).start()
            finally:
                threading.stack_size(usual)
        return matcher

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        needs = "Structured output and bad_words need a tokenizer that can write every byte"
        if self._content is None:
            raise ArgumentError(f"{needs}, and the model came without one.")
        backend = tokenizers.Tokenizer.from_buffer(self._content)
        backend.no_truncation()
        backend.no_padding()
        added = backend.get_added_tokens_decoder().items()
        special = {token.content: n for n, token in added if token.special and n < self._size}
        backend.add_special_tokens([END])
        (end,) = (n for n, t in backend.get_added_tokens_decoder().items() if t.content == END)
        size = max(self._size, end + 1)
        try:
            return Vocabulary(LLTokenizer(backend.to_str(), size, end), special)
        except ValueError as error:
            raise ArgumentError(f"{needs}: a byte-level one, or one with byte fallback.") from error

    @cached_property
    def _spellings(self) -> Spellings:
        tokenizer, special = self._vocabulary
        blank = {*special.values(), *range(tokenizer.eos_token, self._size)}
        texts = [b"" if n in blank else tokenizer.decode_bytes([n]) for n in range(self._size)]
        return Spellings(texts, special)


def _new_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Sequences take copies. The first mask is the slowest, and they inherit its work."""
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return matcher


def _reworded(problem: str, name: str) -> str:
    """Without the places in a Lark text that the caller has not written."""
    if name != "grammar":
        problem = re.sub(r"^at \d+\(\d+\): |\n +\d+ \| .*", "", problem, flags=re.DOTALL)
    problem = problem.replace("failed to compile JSON schema: regex", 'in a "pattern", regex')
    problem = problem.replace("failed to compile JSON schema: ", "")
    problem = problem.replace("Unimplemented keys:", "these keywords are not supported:")
    problem = re.sub("Enable 'coerce_one_of.*", "Use anyOf, or cases that cannot overlap.", problem)
    problem = problem.replace("NoExtensionBias", "it allows no text.")
    problem = problem.removesuffix("<non-verbose/>").strip()
    return problem if len(problem) < 800 else f"{problem[:400]} ... {problem[-400:]}"
