"""What `inferd status` and the page show."""

import time
from typing import Literal

import msgspec

from inferd import __version__
from inferd.repository import IndexEntry
from inferd.server.series import Series
from inferd.server.service import Service
from inferd.tasks.vision.recipe import takes_pictures

_RATE_SECONDS = 10


class LastError(msgspec.Struct):
    #: In seconds since the epoch.
    time: float
    text: str


class ModelStatus(msgspec.Struct):
    name: str
    version: str | None
    state: Literal["LOADING", "READY", "UNAVAILABLE"]
    reason: str | None
    drivers: tuple[str, ...] = ()
    takes_pictures: bool = False
    requests: int = 0
    failures: int = 0
    #: Of those that succeeded in the last ten seconds.
    requests_per_second: float = 0
    #: Of the last 256 that succeeded.
    p50_seconds: float | None = None
    p99_seconds: float | None = None
    last_error: LastError | None = None


class Status(msgspec.Struct):
    version: str
    ready: bool
    models: list[ModelStatus]


def status(service: Service) -> Status:
    return Status(__version__, service.is_ready, [_of_version(service, entry) for entry in service.catalog.index()])


def _of_version(service: Service, entry: IndexEntry) -> ModelStatus:
    row = ModelStatus(entry.name, entry.version, entry.state, entry.reason)
    if model := service.catalog.versions(entry.name).get(int(entry.version or 0)):
        description = model.preferred.description
        series = service.series.get((model.name, model.version)) or Series()
        row.drivers = description.drivers
        row.takes_pictures = takes_pictures(description.methods[description.method(None)])
        row.requests = series.requests.total()
        row.failures = series.requests.total() - series.requests[200]
        row.last_error = series.last_error and LastError(*series.last_error)
        if seconds := sorted(seconds for _, seconds in series.recent):
            row.p50_seconds = seconds[len(seconds) // 2]
            row.p99_seconds = seconds[len(seconds) * 99 // 100]
            ages = [age for end, _ in series.recent if (age := time.monotonic() - end) < _RATE_SECONDS]
            row.requests_per_second = len(ages) / (ages[0] if len(ages) == series.recent.maxlen else _RATE_SECONDS)
    return row
