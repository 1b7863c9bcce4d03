"""The Prometheus metrics. Labels come from the models that are served, never from what a client sends."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from inferd.repository import ModelRepository
from inferd.runtime.pool import Inference, WorkerPool
from inferd.runtime.served import ServedModel

_MODEL = ["model", "version"]
_BUCKETS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, repository: ModelRepository, pool: WorkerPool) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._repository, self._pool = repository, pool
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._requests = Counter(
            "inferd_requests", "Inference requests, by HTTP status.", [*_MODEL, "status"], registry=self._registry
        )
        self._total = self._histogram("request", "From a request's whole body to its encoded reply.", _MODEL)
        self._queue = self._histogram("queue", "Waiting for a worker.", _MODEL)
        self._compute = self._histogram("compute", "Spent in a driver for one request.", [*_MODEL, "driver"])

    def _histogram(self, name: str, text: str, labels: list[str]) -> Histogram:
        buckets = [round(bound, 6) for bound in _BUCKETS]
        return Histogram(f"inferd_{name}_duration_seconds", text, labels, registry=self._registry, buckets=buckets)

    def count(self, model: ServedModel, status: int) -> None:
        self._requests.labels(model.name, model.version, status).inc()

    def observe(self, model: ServedModel, inference: Inference, seconds: float) -> None:
        self._total.labels(model.name, model.version).observe(seconds)
        self._queue.labels(model.name, model.version).observe(inference.queue_seconds)
        for driver, spent in inference.compute_seconds.items():
            self._compute.labels(model.name, model.version, driver).observe(spent)

    def forget(self, model: ServedModel) -> None:
        """Or months of new versions would leave months of series."""
        for metric in (self._requests, self._total, self._queue, self._compute):
            metric.remove_by_labels({"model": model.name, "version": str(model.version)})

    def collect(self) -> Iterator[GaugeMetricFamily]:
        ready = GaugeMetricFamily("inferd_model_ready", "1 for a version that is served, else 0.", labels=_MODEL)
        for entry in self._repository.index():
            ready.add_metric([entry.name, entry.version or ""], entry.state == "READY")
        waiting = GaugeMetricFamily("inferd_queue_length", "Requests that are waiting for a worker.", labels=_MODEL)
        for model in self._repository.serving.values():
            waiting.add_metric([model.name, str(model.version)], self._pool.waiting(model))
        yield from (ready, waiting)

    def render(self) -> bytes:
        return generate_latest(self._registry)
