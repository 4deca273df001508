"""Collects the Prometheus metrics that `/metrics` reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import Scope

from mlrt.api.program import Program
from mlrt.api.runtime import Runtime, engine_of

# The bounds of the latency histogram, in seconds: from 1 ms to 50 s.
_BUCKETS = [float(f"{step}e{power}") for power in range(-3, 2) for step in (1, 2.5, 5)]
# Each metric's type, its name, its field of `BatchStatistics`, and its help text.
_BATCH_METRICS = (
    (CounterMetricFamily, "batched_requests", "requests", "Requests put up for batching."),
    (CounterMetricFamily, "batches", "batches", "Batches, counting those of one request."),
    (CounterMetricFamily, "failed_batches", "failed_batches", "Their requests ran again."),
    (GaugeMetricFamily, "padding_differs", "padding_differs", "1 if padding was given up."),
)


class Metrics(Collector):
    """The server's metrics. `record` counts requests, and `collect` reads the rest on a scrape."""

    def __init__(
        self, models: Mapping[str, Program], runtime: Runtime, in_flight: Callable[[], int]
    ) -> None:
        self._models, self._runtime, self._in_flight = models, runtime, in_flight
        self.registry = registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "mlrt_requests", "Inference requests, by status.", ["model", "code"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "mlrt_request_duration_seconds",
            "From the arrival of a request to the start of its successful response.",
            ["model"],
            registry=registry,
            buckets=_BUCKETS,
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, scope: Scope, status: int, seconds: float) -> None:
        """Count a finished request, if it asked for an inference."""
        if scope["method"] == "POST":
            name = scope["path"].removeprefix("/v2/models/").partition("/")[0]
            model = name if name in self._models else ""  # Clients must not make up labels.
            self._requests.labels(model, status).inc()
            if status == 200:
                self._seconds.labels(model).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        pool = engine_of(self._runtime).pool
        yield GaugeMetricFamily("mlrt_requests_in_flight", "Not yet answered.", self._in_flight())
        yield GaugeMetricFamily("mlrt_workers", "The compute budget.", pool.size)
        yield GaugeMetricFamily("mlrt_busy_workers", "Workers that are computing.", pool.busy)
        statistics = {name: program.batch_statistics() for name, program in self._models.items()}
        for family_type, name, field, help_text in _BATCH_METRICS:
            family = family_type(f"mlrt_{name}", help_text, labels=["model"])
            for model, totals in statistics.items():
                family.add_metric([model], getattr(totals, field))
            yield family
