"""Collects the Prometheus metrics that `/metrics` reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mlrt.runtime.engine import Engine
from mlrt.serving.models import Catalog

# The bounds of the histograms, in seconds: from 1 ms to 50 s.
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

    def __init__(self, catalog: Catalog, engine: Engine, in_flight: Callable[[], int]) -> None:
        self._catalog, self._engine, self._in_flight = catalog, engine, in_flight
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
        self._queued = prometheus.Histogram(
            "mlrt_queue_duration_seconds",
            "How long a successful request waited for workers and for batches.",
            ["model"],
            registry=registry,
            buckets=_BUCKETS,
        )
        # Each model's series of those three metrics, which are slow to look up by their labels.
        self._series: dict[str, tuple[Any, Any, Any]] = {}
        self.shed = prometheus.Counter(
            "mlrt_shed_requests",
            "Requests refused because they could not have met their deadlines.",
            ["model"],
            registry=registry,
        )
        self.load_failures = prometheus.Counter(
            "mlrt_model_load_failures",
            "Versions in the repository that could not be loaded.",
            ["model"],
            registry=registry,
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, name: str, status: int, seconds: float, queued_s: float) -> None:
        """Count a finished inference request."""
        model = name if name in self._catalog.served else ""  # Clients must not make up labels.
        if status != 200:
            return self._requests.labels(model, status).inc()
        if (series := self._series.get(model)) is None:
            histograms = self._seconds.labels(model), self._queued.labels(model)
            series = self._series[model] = (self._requests.labels(model, status), *histograms)
        series[0].inc()
        series[1].observe(seconds)
        series[2].observe(queued_s)

    def collect(self) -> Iterator[Metric]:
        pool, models = self._engine.pool, self._catalog.models()
        yield GaugeMetricFamily("mlrt_requests_in_flight", "Not yet answered.", self._in_flight())
        yield GaugeMetricFamily("mlrt_workers", "The compute budget.", pool.size)
        yield GaugeMetricFamily("mlrt_busy_workers", "Workers that are computing.", pool.busy)
        versions = GaugeMetricFamily("mlrt_model_version", "The one served.", labels=["model"])
        for model in models:
            versions.add_metric([model.name], float(model.version))
        yield versions
        statistics = {model.name: model.batch_statistics() for model in models}
        for family_type, metric, field, help_text in _BATCH_METRICS:
            family = family_type(f"mlrt_{metric}", help_text, labels=["model"])
            for name, totals in statistics.items():
                family.add_metric([name], getattr(totals, field))
            yield family
        fallbacks = CounterMetricFamily(
            "mlrt_try_call_fallbacks", "Fallbacks that were taken.", labels=["location", "cause"]
        )
        for fallback in self._engine.fallbacks.statistics():
            fallbacks.add_metric([fallback.location, fallback.cause], fallback.count)
        yield fallbacks
