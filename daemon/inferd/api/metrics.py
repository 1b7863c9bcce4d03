"""The Prometheus metrics. Labels come from the models that are served, never from what a client sends."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from inferd.api.service import Service
from inferd.machine.thermal import Thermals, read_thermals
from inferd.scheduling.jobs import Inference
from inferd.scheduling.served import ServedModel

_MODEL = ["model", "version"]
_BUCKETS = [round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2.5, 5)]

_Samples = Iterable[tuple[Sequence[object], float]]


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._service, self._thermals = service, Thermals()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._per_version: list[Counter | Histogram] = []
        self._requests = self._counter("requests", "Inference requests, by HTTP status.", "status")
        self._dropped = self._counter("requests_dropped", "Requests that were not run, by cause.", "cause")
        self._runs = self._counter("runs", "Runs that succeeded; a batch is one.", "threads")
        self._total = self._histogram("request", "From a request's whole body to its encoded reply.")
        self._queue = self._histogram("queue", "From a request's whole body to the start of its run.")
        self._compute = self._histogram("compute", "Spent in a driver for one request.", "driver")
        service.repository.promoter.on_retired.append(self._forget)

    def count(self, model: ServedModel, status: int, cause: str | None = None) -> None:
        if model.descriptor >= 0:  # or its series have been forgotten
            self._requests.labels(model.name, model.version, status).inc()
            if cause:
                self._dropped.labels(model.name, model.version, cause).inc()

    def observe(self, model: ServedModel, inference: Inference, seconds: float) -> None:
        self._total.labels(model.name, model.version).observe(seconds)
        self._queue.labels(model.name, model.version).observe(inference.queue_seconds)
        if inference.leads_run:
            self._runs.labels(model.name, model.version, inference.threads).inc()
        for driver, spent in inference.compute_seconds.items():
            self._compute.labels(model.name, model.version, driver).observe(spent)

    async def render(self) -> bytes:
        self._thermals = await asyncio.to_thread(read_thermals, self._service.config.scheduler.sysfs)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_models()
        yield from self._of_devices()
        yield from self._of_daemon()

    def _of_models(self) -> Iterator[Metric]:
        catalog, dispatcher = self._service.catalog, self._service.dispatcher
        index = {(entry.name, entry.version or ""): entry for entry in catalog.index()}
        models = {(model.name, model.version): model for model in catalog.models()}
        ready = ((key, entry.state == "READY") for key, entry in index.items())
        yield _gauge("model_ready", "1 for a version that is served, else 0.", _MODEL, ready)
        failed = ((key, not key[1] or bool(catalog.refusal(key[0], int(key[1])))) for key in index)
        yield _gauge("model_failed", "1 for a version whose files are refused or set aside, else 0.", _MODEL, failed)
        yield _counts("model_loads", "Loads, by outcome.", ["model", "outcome"], catalog.loads.items())
        memory = ((key, self._service.repository.promoter.memory_of(model)) for key, model in models.items())
        yield _gauge("model_memory_bytes", "What a version counts for in the memory budget.", _MODEL, memory)
        waiting = ((key, dispatcher.waiting(model)) for key, model in models.items())
        yield _gauge("queue_length", "Requests that are waiting for a worker.", _MODEL, waiting)
        sequences = {name: len(table) for name, table in dispatcher.sequences.items() if name in catalog.serving}
        yield _gauge("sequences", "Sequences that are open.", ["model"], _by_label(sequences))

    def _of_devices(self) -> Iterator[Metric]:
        shown = [(model, verdict) for model in self._service.catalog.models() if (verdict := model.offload.shown)]
        choices = (
            ((model.name, model.version, verdict.driver, verdict.cause, verdict.reason), verdict.cause.is_in_favour)
            for model, verdict in shown
        )
        labels = [*_MODEL, "driver", "cause"]
        yield _gauge("model_on_device", "1 for a version that a device runs, else 0.", [*labels, "reason"], choices)
        fallbacks = (
            ((model.name, model.version, verdict.driver, cause), count)
            for model, verdict in shown
            for cause, count in model.offload.fallbacks.items()
        )
        yield _counts("fallbacks", "Faults of a device that left a version on the CPU.", labels, fallbacks)

    def _of_daemon(self) -> Iterator[Metric]:
        service, dispatcher, thermals = self._service, self._service.dispatcher, self._thermals
        for name, text, value in (
            ("workers", "Worker processes.", len(dispatcher.pool.workers)),
            ("cores", "Cores that can be busy at once.", dispatcher.cores.topology.most_threads),
            ("held_bytes", "Bytes of the requests and replies that are under way.", service.held.total),
            ("memory_budget_bytes", "What the models may hold together.", service.repository.promoter.budget),
            ("shedding", "1 while heat has requests refused, else 0.", dispatcher.lowest_priority_served < math.inf),
            ("config_current", "0 if the last reload found a bad config, else 1.", service.is_config_current),
        ):
            yield _gauge(name, text, [], [((), value)])
        deaths = dispatcher.pool.deaths + dispatcher.lanes.deaths
        yield _counts("worker_deaths", "Workers that were lost.", ["cause"], _by_label(deaths))
        yield _counts(
            "retries",
            "Requests that were run again after a worker's or a device's fault.",
            [],
            [((), dispatcher.retries)],
        )
        yield _gauge("temperature_celsius", "By thermal zone.", ["zone"], _by_label(thermals.celsius))
        yield _gauge("throttled", "1 while the cores are being slowed, else 0.", ["by"], _by_label(thermals.throttled))

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        self._per_version.append(made := Counter(f"inferd_{name}", text, [*_MODEL, *labels], registry=self._registry))
        return made

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        made = Histogram(
            f"inferd_{name}_duration_seconds", text, [*_MODEL, *labels], registry=self._registry, buckets=_BUCKETS
        )
        self._per_version.append(made)
        return made

    def _forget(self, model: ServedModel) -> None:
        """Or months of new versions would leave months of series."""
        if model.version not in self._service.catalog.versions(model.name):
            for metric in self._per_version:
                metric.remove_by_labels({"model": model.name, "version": str(model.version)})


def _by_label(values: Mapping[str, float]) -> _Samples:
    return (([label], value) for label, value in values.items())


def _gauge(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"inferd_{name}", text, labels=labels), samples)


def _counts(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"inferd_{name}", text, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: _Samples) -> Metric:
    for labels, value in samples:
        family.add_metric([*map(str, labels)], value)
    return family
