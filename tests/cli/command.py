"""Running the `trtgen` command in a process of its own."""

import subprocess
import sys


def trtgen(*arguments, stdin="", stdout=subprocess.PIPE):
    command = [sys.executable, "-m", "trtgen", *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, stdout=stdout, stderr=subprocess.PIPE, encoding="utf-8"
    )
