"""Work on users' grammars and schemas that needs a time limit.

Nothing can interrupt llguidance or the validator, so they run in a child process that is killed.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from llguidance import LLMatcher

from trtgen.child import ChildDied, Worker
from trtgen.errors import TrtgenError
from trtgen.outputs import ToolCall
from trtgen.structured.limits import MAX_COMPILE_SECONDS, MAX_VALIDATION_SECONDS
from trtgen.structured.stack import start_with_deep_stack
from trtgen.structured.validation import AnswerSchemas, InvalidAnswer, validate_answer

BUSY_WAIT_SECONDS = 0.1  # Starting another child takes about as long.


class Sandbox:
    """Keeps one child for the next call, and starts others while that one is busy."""

    def __init__(self) -> None:
        self._workers: set[Worker] = set()
        self._idle = SimpleQueue[Worker]()
        self._taking = threading.Lock()  # A crowd of callers starts children one at a time.
        self.close = weakref.finalize(self, _close_all, self._workers)

    def compiles_in_time(self, lark: str) -> bool:
        """Return whether compiling a grammar ends within the time limit, even with an error."""
        try:
            self._call(_compile, lark, seconds=MAX_COMPILE_SECONDS)
        except TimeoutError:
            return False
        except ChildDied:
            raise TrtgenError("The process that was trying this grammar died.") from None
        return True

    def validate(self, schemas: AnswerSchemas, text: str, tool_calls: Sequence[ToolCall]) -> None:
        """Raise a TrtgenError unless a complete answer is shown to fit its schemas in time."""
        try:
            self._call(validate_answer, schemas, text, tool_calls, seconds=MAX_VALIDATION_SECONDS)
        except TimeoutError:
            raise InvalidAnswer(
                f"Validating the answer against its schema takes over {MAX_VALIDATION_SECONDS} s."
            ) from None
        except ChildDied:
            raise TrtgenError("The process that was validating this answer died.") from None

    def _call(self, function: Callable[..., None], *arguments: Any, seconds: float) -> None:
        worker = self._take()
        has_answered = False  # After Ctrl-C, the next call would get this call's answer.
        try:
            worker.call(function, *arguments, timeout=seconds)
            has_answered = True
        except InvalidAnswer:
            has_answered = True
            raise
        finally:
            if has_answered and self._idle.empty() and self.close.alive:
                self._idle.put(worker)
            else:
                self._discard(worker)

    def _take(self) -> Worker:
        with self._taking:
            with suppress(Empty):
                while True:
                    worker = self._idle.get(block=bool(self._workers), timeout=BUSY_WAIT_SECONDS)
                    if worker.alive:
                        return worker
                    self._discard(worker)  # A terminal sends Ctrl-C to the children too.
            worker = Worker()
            self._workers.add(worker)
        try:
            worker.call(_start)  # The child's imports do not count against a time limit.
        except BaseException:
            self._discard(worker)
            raise
        return worker

    def _discard(self, worker: Worker) -> None:
        self._workers.discard(worker)
        worker.close()


def _close_all(workers: set[Worker]) -> None:
    for worker in workers.copy():
        worker.close()


def _start() -> None:
    """Make a child import this module."""


def _compile(lark: str) -> None:
    grammar = LLMatcher.grammar_from_lark(lark)
    start_with_deep_stack(lambda: LLMatcher.validate_grammar(grammar)).result()
