"""What `inferd status` and the page show."""

import secrets
import time

import msgspec

from inferd import __version__
from inferd.log import printable
from inferd.modelfiles.task_specs import TaskKind, kind_of
from inferd.repository.catalog import Catalog
from inferd.repository.index import IndexEntry, IndexState, index
from inferd.server.series import Series
from inferd.server.service import Service
from inferd.tasks.vision.pipeline import takes_pictures

_RATE_SECONDS = 10
#: Versions and plans are numbered from 1 at each start, so this tells one start's from another's.
_SALT = secrets.randbits(60)


class LastError(msgspec.Struct):
    #: This is in seconds since the epoch.
    time: float
    text: str


class ModelStatus(msgspec.Struct):
    """One row: a version that was found, with its figures if it is serving."""

    name: str
    version: str | None
    state: IndexState
    reason: str | None
    #: This is true if its files are refused or set aside, and false if it is only superseded, unloaded or not chosen.
    failed: bool = False
    #: This changes whenever other files, such as new weights or labels, come to serve as this version.
    revision: str | None = None
    #: This changes with the plan that answers a lone request.
    plan_revision: str | None = None
    drivers: tuple[str, ...] = ()
    takes_pictures: bool = False
    #: This is what it does with text or speech, if anything.
    task: TaskKind | None = None
    #: This is false for a version on demand that is not in memory now.
    in_memory: bool = False
    #: This is what it holds: its weights, and its activations and state in all workers.
    memory_bytes: int = 0
    requests: int = 0
    failures: int = 0
    #: This counts those that succeeded in the last ten seconds.
    requests_per_second: float = 0
    #: These are of the last 256 that succeeded.
    p50_seconds: float | None = None
    p99_seconds: float | None = None
    last_error: LastError | None = None


class Status(msgspec.Struct):
    """The reply of `GET /v1/status`."""

    version: str
    ready: bool
    models: list[ModelStatus]
    memory_reserved_bytes: int = 0
    memory_limit_bytes: int = 0
    model_directory: str | None = None


def status(service: Service) -> Status:
    rows = [_row(service, entry) for entry in index(service.catalog)]
    account = service.scheduler.account
    directory = printable(str(service.root))
    return Status(__version__, service.is_ready, rows, account.used, int(account.limit), directory)


def _row(service: Service, entry: IndexEntry) -> ModelStatus:
    row = ModelStatus(entry.name, entry.version, entry.state, entry.reason, _has_failed(service.catalog, entry))
    version = service.catalog.versions(entry.name).get(int(entry.version or 0))
    if not version:
        return row
    row.revision = _revision(version.id, id(version.metadata))  # New side files replace that object.
    row.plan_revision = _revision(version.preferred_plan.id)
    description = version.preferred_plan.description
    row.drivers = description.drivers
    row.takes_pictures = takes_pictures(description.methods[description.method(None)])
    row.task = kind_of(description.task)
    row.in_memory = version in service.scheduler.residency
    row.memory_bytes = sum(service.scheduler.memory_of(version))

    series = service.series.get(version.key) or Series()
    row.requests = series.requests.total()
    row.failures = row.requests - series.requests[200]
    row.last_error = series.last_error and LastError(*series.last_error)
    if seconds := sorted(seconds for _, seconds in series.recent):
        row.p50_seconds = seconds[len(seconds) // 2]
        row.p99_seconds = seconds[len(seconds) * 99 // 100]
        row.requests_per_second = _rate(series)
    return row


def _has_failed(catalog: Catalog, entry: IndexEntry) -> bool:
    """An entry with no version stands for files that the scan has skipped."""
    if entry.version is None:
        return True
    return not catalog.is_unloaded(entry.name) and bool(catalog.refusal((entry.name, int(entry.version))))


def _revision(*identities: int) -> str:
    return f"{abs(hash((_SALT, *identities))):x}"


def _rate(series: Series) -> float:
    """If even the oldest request that is remembered is recent, the rate is taken over the time since that one."""
    now = time.monotonic()
    ages = [now - end for end, _ in series.recent if now - end < _RATE_SECONDS]
    return len(ages) / (ages[0] if len(ages) == series.recent.maxlen else _RATE_SECONDS)
