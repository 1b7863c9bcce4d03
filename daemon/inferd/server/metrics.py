"""The Prometheus metrics. Labels come from the models that are served, never from what a client sends."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from inferd.machine.thermal import Thermals, read_thermals
from inferd.repository.index import index
from inferd.server.durations import Durations
from inferd.server.service import Service

_MODEL = ["model", "version"]

_Samples = Iterable[tuple[Sequence[object], float]]


async def render_metrics(service: Service) -> bytes:
    thermals = await asyncio.to_thread(read_thermals, service.config.scheduler.sysfs)
    return generate_latest(_Scrape(service, thermals))


class _Scrape(Collector):
    """Reads the daemon's parts once, and stores nothing of its own."""

    def __init__(self, service: Service, thermals: Thermals) -> None:
        self._service = service
        self._thermals = thermals

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests()
        yield from self._of_tasks()
        yield from self._of_models()
        yield from self._of_memory()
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

    def _of_tasks(self) -> Iterator[Metric]:
        series = [(key, each.tasks) for key, each in self._service.series.items() if each.tasks.count]
        tokens = (((*key, kind), count) for key, each in series for kind, count in each.tokens.items())
        yield _counts("tokens", "Tokens of the requests that succeeded.", [*_MODEL, "kind"], tokens)
        sound = ((key, each.audio_seconds) for key, each in series if each.audio_seconds)
        yield _counts("audio_seconds", "Sound that was heard or made.", _MODEL, sound)
        firsts = ((key, each.first_output) for key, each in series)
        yield _histogram("first_output", "From a request's whole body to its first text or sound.", _MODEL, firsts)
        rates = ((key, each.tokens_per_second) for key, each in series if each.tokens_per_second)
        yield _gauge("tokens_per_second", "Of the latest answer, after its first token.", _MODEL, rates)
        factors = ((key, each.real_time_factor) for key, each in series if each.real_time_factor)
        yield _gauge("real_time_factor", "The latest request's time, over the length of its sound.", _MODEL, factors)

    def _of_models(self) -> Iterator[Metric]:
        catalog = self._service.catalog
        scheduler = self._service.scheduler
        entries = {(entry.name, entry.version or ""): entry for entry in index(catalog)}
        ready = ((key, entry.state == "READY") for key, entry in entries.items())
        yield _gauge("model_ready", "1 for a version that is served, else 0.", _MODEL, ready)
        failed = (
            ((name, number), not number or bool(catalog.refusal((name, int(number))))) for name, number in entries
        )
        yield _gauge("model_failed", "1 for a version whose files are refused or set aside, else 0.", _MODEL, failed)
        yield _counts("model_loads", "Loads, by outcome.", ["model", "outcome"], catalog.loads.items())

        versions = catalog.all_versions()
        waiting = ((version.key, scheduler.backlog.waiting(version)) for version in versions)
        yield _gauge("queue_length", "Requests that are waiting for a worker.", _MODEL, waiting)
        counts = scheduler.sequences.counts_by_model()
        sequences = {name: count for name, count in counts.items() if catalog.versions(name)}
        yield _gauge("sequences", "Sequences that are open.", ["model"], _by_label(sequences))

    def _of_memory(self) -> Iterator[Metric]:
        scheduler = self._service.scheduler
        budget = self._service.repository.budget
        in_memory = {version: version in scheduler.residency for version in self._service.catalog.all_versions()}
        present = ((version.key, is_in) for version, is_in in in_memory.items())
        yield _gauge("model_in_memory", "0 for a version on demand that is not in memory, else 1.", _MODEL, present)
        counted = ((version.key, budget.size_of(version) if is_in else 0) for version, is_in in in_memory.items())
        yield _gauge("model_memory_bytes", "What a version counts for in the memory budget.", _MODEL, counted)
        held = (
            ((*version.key, use), size)
            for version in in_memory
            for use, size in scheduler.memory_of(version)._asdict().items()
        )
        yield _gauge("model_resident_bytes", "What a version holds, as measured.", [*_MODEL, "use"], held)
        reserved = (([use], size) for use, size in scheduler.account.by_use.items())
        yield _gauge("memory_reserved_bytes", "What counts against the daemon's limit.", ["use"], reserved)

    def _of_devices(self) -> Iterator[Metric]:
        choices = []
        fallbacks = []
        for version in self._service.catalog.all_versions():
            if verdict := version.placement.shown:
                subject = (*version.key, verdict.driver)
                choices.append(((*subject, verdict.cause, verdict.reason), verdict.cause.is_in_favour))
                fallbacks += [((*subject, cause), count) for cause, count in version.placement.fallbacks.items()]
        labels = [*_MODEL, "driver", "cause"]
        yield _gauge("model_on_device", "1 for a version that a device runs, else 0.", [*labels, "reason"], choices)
        yield _counts("fallbacks", "Faults of a device that left a version on the CPU.", labels, fallbacks)

    def _of_daemon(self) -> Iterator[Metric]:
        service = self._service
        scheduler = service.scheduler
        thermals = self._thermals
        is_shedding = scheduler.backlog.lowest_priority_served < math.inf
        for name, text, value in (
            ("workers", "Worker processes.", len(scheduler.cpu_pool.workers)),
            ("cores", "Cores that can be busy at once.", scheduler.topology.max_threads),
            ("held_bytes", "Bytes of the requests and replies that are under way.", service.held.total),
            ("memory_budget_bytes", "What the models may hold together.", service.repository.budget.limit),
            ("memory_limit_bytes", "What the whole daemon may hold.", scheduler.account.limit),
            ("shedding", "1 while heat has requests refused, else 0.", is_shedding),
            ("config_current", "0 if the last reload found a bad config, else 1.", service.is_config_current),
        ):
            yield _gauge(name, text, [], [((), value)])
        deaths = scheduler.cpu_pool.deaths + scheduler.device_pool.deaths
        yield _counts("worker_deaths", "Workers that were lost.", ["cause"], _by_label(deaths))
        retries = [((), scheduler.recovery.retries)]
        yield _counts("retries", "Requests that were run again after a worker's or a device's fault.", [], retries)
        suspensions = [((), scheduler.preemptor.suspensions)]
        yield _counts("suspensions", "Times that a run was suspended for another.", [], suspensions)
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
