"""How trtgen shows what it is doing: log lines, progress bars and NVTX ranges."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

if sys.platform == "darwin":  # nvtx has no wheel for macOS, where no profiler would read a range

    @contextmanager
    def annotate(name: str, domain: str) -> Iterator[None]:
        yield
else:
    from nvtx import annotate

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

NVTX_DOMAIN = "trtgen"

log = logging.getLogger("trtgen")


class Range(Protocol):
    def __call__(self, function: F) -> F: ...
    def __enter__(self) -> object: ...
    def __exit__(self, *exception: object) -> None: ...


def traced(name: str) -> Range:
    """An NVTX range in trtgen's domain. It works as a decorator and in a `with` statement."""
    return cast(Range, annotate(name, domain=NVTX_DOMAIN))


def progress(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items` while a bar on standard error counts them."""
    columns = description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, redirect_stdout=False, disable=not total) as bar:
        yield from bar.track(items, total)


def in_parallel(
    function: Callable[[T], R], items: Sequence[T], description: str, threads: int
) -> list[R]:
    """Map with a progress bar. After an error or Ctrl-C, no further item is started."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(progress(pool.map(function, items), description, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)
