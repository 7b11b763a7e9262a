"""What the server counts, for Prometheus."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString

FINE = [n / 10_000 for n in (*range(1, 21), *range(25, 55, 5))]  # seconds: 0.1 ms apart at first
COARSE = [0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, INF]


class Histogram(Collector):
    """The library's own takes locks, and too long to be on a token's path."""

    def __init__(self, name: str, meaning: str, bounds: list[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._counts, self._sum = [0] * len(bounds), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        yield HistogramMetricFamily(self._name, self._meaning, list(buckets), self._sum)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.gaps = Histogram("trtgen_gap_seconds", "Between two tokens", FINE + COARSE)
        self.first_tokens = Histogram(
            "trtgen_first_token_seconds",
            "From a request's arrival to a choice's first token",
            FINE[4::5] + COARSE,
        )
        registry.register(self.gaps)
        registry.register(self.first_tokens)
        self.requests = Counter(
            "trtgen_requests", "Completion requests that have ended", ["ending"], registry=registry
        )
        self.tokens = Counter("trtgen_tokens", "Tokens of requests", ["kind"], registry=registry)
        self.choices = Gauge("trtgen_open_choices", "Running or waiting", registry=registry)
        self.held = Gauge("trtgen_held_bytes", "Of bodies and responses", registry=registry)
