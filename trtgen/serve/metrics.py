"""The server's metrics, for Prometheus."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString

from trtgen.serve.admission import Admission, MemoryBudget
from trtgen.serve.processes.model_client import ModelClient
from trtgen.serve.responses_api.store import ResponseStore

# The upper bounds of the histograms' buckets, in seconds.
FINE_BOUNDS = [n / 10_000 for n in (*range(1, 21), *range(25, 55, 5))]
COARSE_BOUNDS = [0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10]
GAP_BOUNDS = [*FINE_BOUNDS, *COARSE_BOUNDS, INF]
LATENCY_BOUNDS = [*FINE_BOUNDS[4::5], *COARSE_BOUNDS, 30, 60, 120, 300, 600, INF]


class Histogram:
    """A histogram without locks, as those of prometheus_client are too slow for each token."""

    def __init__(self, name: str, description: str, bounds: list[float]) -> None:
        self._name = name
        self._description = description
        self._bounds = bounds
        self._counts = [0] * len(bounds)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self) -> Metric:
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        return HistogramMetricFamily(self._name, self._description, list(buckets), self._sum)


class Metrics(Collector):
    """Requests add to the counters and histograms. The gauges are read when they are scraped."""

    def __init__(
        self, model: ModelClient, admission: Admission, memory: MemoryBudget, store: ResponseStore
    ) -> None:
        self._model = model
        self._admission = admission
        self._memory = memory
        self._store = store
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.requests = Counter(
            "trtgen_requests", "Requests that have ended.", ["ending"], registry=self.registry
        )
        self.tokens = Counter(
            "trtgen_tokens", "The tokens of requests.", ["kind"], registry=self.registry
        )
        self.gap = Histogram("trtgen_gap_seconds", "The inter-token latency.", GAP_BOUNDS)
        self.first_token = Histogram(
            "trtgen_first_token_seconds", "The time to a choice's first token.", LATENCY_BOUNDS
        )
        self.queue_time = Histogram(
            "trtgen_queue_seconds", "The time that a choice waited to run.", LATENCY_BOUNDS
        )
        self.request_time = Histogram(
            "trtgen_request_seconds", "The total latency of a finished request.", LATENCY_BOUNDS
        )

    def collect(self) -> Iterator[Metric]:
        for histogram in self.gap, self.first_token, self.queue_time, self.request_time:
            yield histogram.family()
        stats = self._model.stats
        gauges = [
            ("running_choices", "The choices in the batch.", stats.num_running),
            ("waiting_choices", "The choices that wait for the batch.", stats.num_waiting),
            ("open_choices", "The choices that count as admitted.", self._admission.num_open),
            ("capacity_choices", "max_batch plus max_queue.", self._admission.capacity),
            ("kv_cache_usage_ratio", "The share of the KV cache in use.", stats.kv_cache_usage),
            ("held_bytes", "The waiting bodies and unsent responses.", self._memory.num_bytes),
            ("stored_bytes", "The stored responses.", self._store.num_bytes),
        ]
        for name, description, value in gauges:
            yield GaugeMetricFamily(f"trtgen_{name}", description, value)
        totals = [
            (
                "preemptions",
                "The choices that had to give up their KV cache.",
                stats.num_preemptions,
            ),
            ("draft_tokens", "The draft tokens that were verified.", stats.num_draft_tokens),
            (
                "accepted_draft_tokens",
                "The draft tokens that were right.",
                stats.num_accepted_tokens,
            ),
        ]
        for name, description, value in totals:
            yield CounterMetricFamily(f"trtgen_{name}", description, value)
