"""Starting, pausing and ending the benchmarks' child processes."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

BENCHMARKS = Path(__file__).parents[1]
EXIT_SECONDS = 10


class Python(NamedTuple):
    """The interpreter for a child process, with its extra environment variables."""

    program: str = sys.executable
    variables: Mapping[str, str] = {}
    checkout: Path = BENCHMARKS.parent  # The child imports trtgen from this folder.

    def start(self, *arguments: str, **popen_options: Any) -> subprocess.Popen[bytes]:
        variables = {**os.environ, **self.variables}
        paths = [str(self.checkout), str(BENCHMARKS), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return subprocess.Popen([self.program, "-P", *arguments], env=variables, **popen_options)


def process_tree(pid: int) -> list[psutil.Process]:
    """Return a process and then its descendants, or nothing if it has ended."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def kill_tree(child: subprocess.Popen[bytes]) -> None:
    """Kill a child and its descendants, and wait until they have given their memory back."""
    tree = process_tree(child.pid) if child.poll() is None else []
    for process in tree:
        with suppress(psutil.Error):
            process.kill()
    child.wait()
    deadline = time.monotonic() + EXIT_SECONDS
    for descendant in tree[1:]:
        while not _has_exited(descendant) and time.monotonic() < deadline:
            time.sleep(0.01)


@contextmanager
def suspended(pids: Iterable[int]) -> Iterator[None]:
    """Stop processes and their descendants for a while, including any that are just starting."""
    pids = list(pids)
    stopped: set[psutil.Process] = set()
    try:
        while running := {process for pid in pids for process in process_tree(pid)} - stopped:
            stopped |= running
            for process in running:
                with suppress(psutil.Error):
                    process.suspend()
        yield
    finally:
        for process in stopped:
            with suppress(psutil.Error):
                process.resume()


def _has_exited(process: psutil.Process) -> bool:
    """Tell whether a process has ended. A grandchild may stay a zombie, as we cannot reap it."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.Error:
        return True
