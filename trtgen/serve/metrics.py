"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

FINE = [n / 10_000 for n in (*range(1, 21), *range(25, 55, 5))]  # seconds: 0.1 ms apart at first
COARSE = [0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.gaps = Histogram(
            "trtgen_gap_seconds", "Between two tokens", buckets=FINE + COARSE, registry=registry
        )
        self.first_tokens = Histogram(
            "trtgen_first_token_seconds",
            "From a request's arrival to a choice's first token",
            buckets=FINE[4::5] + COARSE,
            registry=registry,
        )
        self.requests = Counter(
            "trtgen_requests", "Completion requests that have ended", ["ending"], registry=registry
        )
        self.tokens = Counter("trtgen_tokens", "Tokens of requests", ["kind"], registry=registry)
        self.choices = Gauge("trtgen_open_choices", "Running or waiting", registry=registry)
