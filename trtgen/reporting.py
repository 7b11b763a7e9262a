"""How trtgen shows what it is doing: log lines, progress bars and NVTX ranges."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

if sys.platform == "darwin":  # nvtx has no wheel for macOS, where no profiler would read a range.

    @contextmanager
    def annotate(name: str, domain: str) -> Iterator[None]:
        yield
else:
    from nvtx import annotate

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

NVTX_DOMAIN = "trtgen"
PROGRESS_LINE_SECONDS = 10

log = logging.getLogger("trtgen")


class Range(Protocol):
    def __call__(self, function: F) -> F: ...
    def __enter__(self) -> object: ...
    def __exit__(self, *exception: object) -> None: ...


def traced(name: str) -> Range:
    """Make an NVTX range in trtgen's domain. It works as a decorator and in a `with` statement."""
    return cast(Range, annotate(name, domain=NVTX_DOMAIN))


def progress(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, and count them on standard error. A `total` of 0 shows nothing.

    A terminal gets a bar. A file gets a line with the rate every few seconds, and one at the end.
    """
    console = Console(stderr=True)
    if not total:
        yield from items
    elif console.is_terminal or console.is_jupyter:
        columns = description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, redirect_stdout=False) as bar:
            yield from bar.track(items, total)
    else:
        yield from _progress_lines(items, description, total, console)


def _progress_lines(
    items: Iterable[T], description: str, total: int, console: Console
) -> Iterator[T]:
    started = time.perf_counter()
    last_line = started
    for num_done, item in enumerate(items, 1):
        yield item
        now = time.perf_counter()
        if num_done == total or now - last_line >= PROGRESS_LINE_SECONDS:
            last_line = now
            seconds = now - started
            rate = f"{num_done / seconds:.2f} per second"
            console.out(f"{description}: {num_done}/{total} in {seconds:.0f} s, {rate}")


def in_parallel(
    function: Callable[[T], R], items: Sequence[T], description: str, threads: int
) -> list[R]:
    """Map in threads, and show the progress. After an error or Ctrl-C, no new item starts."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(progress(pool.map(function, items), description, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)
