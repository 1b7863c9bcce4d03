"""The Prometheus metrics. Labels come from the models that are served, never from what a client sends."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from inferd.machine.thermal import Thermals, read_thermals
from inferd.server.series import Durations
from inferd.server.service import Service

_MODEL = ["model", "version"]

_Samples = Iterable[tuple[Sequence[object], float]]


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._thermals = Thermals()

    async def render(self) -> bytes:
        self._thermals = await asyncio.to_thread(read_thermals, self._service.config.scheduler.sysfs)
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests()
        yield from self._of_models()
        yield from self._of_devices()
        yield from self._of_daemon()

    def _of_requests(self) -> Iterator[Metric]:
        series = self._service.series.items()
        for name, text, label, counts in (
            ("requests", "Inference requests, by HTTP status.", "status", attrgetter("requests")),
            ("requests_dropped", "Requests that were not run, by cause.", "cause", attrgetter("dropped")),
            ("runs", "Runs that succeeded; a batch is one.", "threads", attrgetter("runs")),
        ):
            samples = (((*key, value), count) for key, each in series for value, count in counts(each).items())
            yield _counts(name, text, [*_MODEL, label], samples)
        totals = ((key, each.total) for key, each in series)
        yield _histogram("request", "From a request's whole body to its encoded reply.", _MODEL, totals)
        waits = ((key, each.queue) for key, each in series)
        yield _histogram("queue", "From a request's whole body to the start of its run.", _MODEL, waits)
        runs = (((*key, driver), spent) for key, each in series for driver, spent in each.compute.items())
        yield _histogram("compute", "Spent in a driver for one request.", [*_MODEL, "driver"], runs)

    def _of_models(self) -> Iterator[Metric]:
        catalog = self._service.catalog
        dispatcher = self._service.dispatcher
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
        service = self._service
        dispatcher = self._service.dispatcher
        thermals = self._thermals
        for name, text, value in (
            ("workers", "Worker processes.", len(dispatcher.pool.workers)),
            ("cores", "Cores that can be busy at once.", dispatcher.cores.topology.max_threads),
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


def _by_label(values: Mapping[str, float]) -> _Samples:
    return (([label], value) for label, value in values.items())


def _gauge(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"inferd_{name}", text, labels=labels), samples)


def _counts(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"inferd_{name}", text, labels=labels), samples)


def _histogram(
    name: str, text: str, labels: list[str], samples: Iterable[tuple[Sequence[object], Durations]]
) -> Metric:
    family = HistogramMetricFamily(f"inferd_{name}_duration_seconds", text, labels=labels)
    for values, durations in samples:
        family.add_metric([*map(str, values)], durations.buckets, durations.seconds)
    return family


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: _Samples) -> Metric:
    for labels, value in samples:
        family.add_metric([*map(str, labels)], value)
    return family
