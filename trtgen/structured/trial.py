"""Trying grammars in a child process, as nothing else can interrupt llguidance.

The child runs this file as a script. It does not import trtgen, which would take ten times as long.
"""

import json
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue

from llguidance import LLMatcher

# llguidance recurses along references, and the longest chain that a grammar holds overflows 8 MiB.
STACK_BYTES = 250 * 2**20
OVERDUE = 124  # an exit status
PATIENCE = 0.05  # seconds to wait for a busy child, which is about what starting another takes


class Trials:
    """It keeps one child for the next grammar, and starts others while that one is busy."""

    def __init__(self) -> None:
        self._children: set[subprocess.Popen[bytes]] = set()
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._taking = threading.Lock()  # so that a crowd starts them one at a time
        self.close = weakref.finalize(self, _kill, self._children)

    def check(self, lark: str, seconds: float) -> None:
        """Raises TimeoutError, or ChildProcessError if the child dies. A faulty grammar passes."""
        child, done = self._take(), False
        assert child.stdin and child.stdout
        try:
            with suppress(OSError, ValueError):  # the latter if `close` comes first
                child.stdin.write(json.dumps([lark, seconds]).encode() + b"\n")
                child.stdin.flush()
                done = bool(child.stdout.read(1))
        finally:
            if done and self._idle.empty() and self.close.alive:
                self._idle.put(child)
            else:
                self._end(child)
        if not done:
            raise TimeoutError if child.returncode == OVERDUE else ChildProcessError

    def _take(self) -> "subprocess.Popen[bytes]":
        with self._taking:
            with suppress(Empty):
                while (child := self._idle.get(bool(self._children), PATIENCE)).poll() is not None:
                    self._end(child)  # as after Ctrl-C, which a terminal sends to it too
                return child
            child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
            self._children.add(child)
            return child

    def _end(self, child: "subprocess.Popen[bytes]") -> None:
        self._children.discard(child)
        _kill({child})


def _kill(children: "set[subprocess.Popen[bytes]]") -> None:
    for child in children.copy():
        with suppress(OSError), child:
            child.kill()


def _serve() -> None:
    """This thread only reads, so that the child ends at once if its parent is killed."""
    threading.stack_size(STACK_BYTES)
    try:
        for line in sys.stdin.buffer:
            threading.Thread(target=_try, args=json.loads(line)).start()
    finally:
        os._exit(0)


def _try(lark: str, seconds: float) -> None:
    (timer := threading.Timer(seconds, os._exit, [OVERDUE])).start()
    try:
        LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
    finally:
        timer.cancel()
        os.write(1, b".")


if __name__ == "__main__":
    _serve()
