"""Trying a grammar in a child process, as nothing else can interrupt llguidance.

The child runs this file as a script. It does not import trtgen, which would take ten times as long.
"""

import os
import subprocess
import sys
import threading

from llguidance import LLMatcher

# llguidance recurses along references, and the longest chain that a grammar holds overflows 8 MiB.
STACK_BYTES = 250 * 2**20
OVERDUE = 124  # an exit status


def compiles_within(lark: str, seconds: float) -> bool:
    """Whether llguidance is done with it by then, also if it finds a fault."""
    command = [sys.executable, "-P", __file__, str(seconds)]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(command, input=lark.encode(), capture_output=True, env=variables)
    return child.returncode != OVERDUE


def _try(lark: str, seconds: float) -> None:
    """The child keeps the time itself, so that it also ends if its parent is killed."""
    threading.stack_size(STACK_BYTES)
    grammar = LLMatcher.grammar_from_lark(lark)
    (thread := threading.Thread(target=LLMatcher.validate_grammar, args=[grammar])).start()
    thread.join(seconds)
    os._exit(OVERDUE if thread.is_alive() else 0)


if __name__ == "__main__":
    _try(sys.stdin.buffer.read().decode(), float(sys.argv[1]))
