"""A grammar's compiled llguidance matchers, of which each sequence takes a copy.

The copies of a matcher share its lexer, whose cache makes their masks fast. They also share its
lock, and its fate: once one copy exceeds a limit on the lexer's work, all of them fail.
"""

from concurrent.futures import Future
from functools import cache
from weakref import WeakSet

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from trtgen.host import threads
from trtgen.structured.limits import MAX_PROPERTIES
from trtgen.structured.stack import start_with_deep_stack

# So that threads can compute masks at once, only this many sequences share a lexer. For further
# ones the grammar is compiled again, unless it is long.
SEQUENCES_PER_LEXER = 16
MAX_RECOMPILED_LENGTH = 2**14

# llguidance's defaults bound the work of compiling, and the work of each mask.
LIMITS = LLParserLimits(verbose_errors=False)
# The parser holds four items for each optional property that may come next, and the defaults would
# stop it at an object with 500 of them.
SCHEMA_LIMITS = LLParserLimits(
    max_items_in_row=8 * MAX_PROPERTIES, step_max_items=200 * MAX_PROPERTIES, verbose_errors=False
)


@cache
def mask_threads() -> int:
    return min(threads(), 8)


class SharedMatcher:
    """A matcher that has read nothing. It starts to compile in the background."""

    def __init__(self, tokenizer: LLTokenizer, lark: str) -> None:
        self._tokenizer = tokenizer
        self._lark = lark
        self.users = WeakSet[object]()
        self.recompile()

    def recompile(self) -> None:
        """Replace the matcher with one that has a new lexer."""
        self.compiled: Future[LLMatcher] = start_with_deep_stack(
            lambda: _new_matcher(self._tokenizer, self._lark)
        )


class CompiledGrammar:
    """The shared matchers of one grammar."""

    def __init__(self, tokenizer: LLTokenizer, lark: str) -> None:
        self._tokenizer = tokenizer
        self._lark = lark
        self.matchers = [SharedMatcher(tokenizer, lark)]

    def matcher_with_room(self) -> SharedMatcher:
        """Return the matcher that a new sequence should copy.

        Fill one matcher before the next, as a lexer is slow until it has seen similar text.
        """
        matcher = min(self.matchers, key=lambda each: len(each.users) // SEQUENCES_PER_LEXER)
        is_full = len(matcher.users) >= SEQUENCES_PER_LEXER
        may_add = len(self.matchers) < mask_threads() and len(self._lark) <= MAX_RECOMPILED_LENGTH
        if is_full and may_add:
            matcher = SharedMatcher(self._tokenizer, self._lark)
            self.matchers.append(matcher)
        matcher.compiled.result()
        return matcher


def _new_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    limits = SCHEMA_LIMITS if "%json" in lark else LIMITS
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    matcher.compute_bitmask()  # The first mask is the slowest, and copies inherit its work.
    return matcher
