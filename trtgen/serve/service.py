"""What the server's requests share: the generator, the limits and the health."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import get_args

from trtgen.errors import ArgumentError, TrtgenError, whole_number
from trtgen.generator import Generator
from trtgen.serve.errors import ApiError
from trtgen.serve.metrics import Metrics
from trtgen.serve.settings import CacheScope


class Service:
    def __init__(
        self, generator: Generator, name: str, max_queue: int, cache_scope: CacheScope
    ) -> None:
        if cache_scope not in get_args(CacheScope):
            raise ArgumentError(f"cache_scope must be client, key or all, not {cache_scope!r:.80}.")
        self.cache_scope = cache_scope
        self.generator, self.name, self.metrics = generator, name, Metrics()
        self.token_bytes = cache(generator.token_bytes)
        self.failure: str | None = None  # of the device, after which nothing more is served
        self._capacity = generator.max_batch + whole_number("max_queue", max_queue, 0)
        self._open = 0
        self.metrics.choices.set_function(lambda: self._open)
        with suppress(TrtgenError):  # the first use of a chat template takes seconds
            generator.encode([{"role": "user", "content": ""}])

    def check_health(self) -> None:
        if self.failure:
            raise ApiError(503, f"The server must be restarted: {self.failure}")

    def check_model(self, name: str) -> None:
        if name != self.name:
            message = f"There is no model {name!r:.80} here, only {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    @contextmanager
    def admitted(self, choices: int) -> Iterator[None]:
        self.check_health()
        if choices > self._capacity:
            raise ApiError(400, f"This server takes at most {self._capacity} choices at once.", "n")
        if self._open + choices > self._capacity:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
        self._open += choices
        try:
            yield
        finally:
            self._open -= choices
