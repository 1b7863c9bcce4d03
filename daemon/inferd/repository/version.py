"""A loaded version of a model, and the one table by which its state changes. No I/O.

    LOADING --> READY ---------------------> DRAINING --> UNLOADED
       |         ^  |                          ^             ^
       |         |  +--> PAUSED or DAMAGED ----+             |
       |         +---------+                                 |
       +-----------------------------------------------------+

Others report what has happened, by calling a method of `Version`. The version decides what follows, and tells its
listener, which carries that out.
"""

import enum
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from inferd.config import ModelSettings
from inferd.modelfiles.interface import Interface, has_free_first_axes
from inferd.modelfiles.side_files import SideFiles
from inferd.modelfiles.triton_config import TritonConfig
from inferd.planning.plan import Description
from inferd.planning.verdict import Cause, HalfVerdict, Verdict
from inferd.repository.history import CRASH_WINDOW_SECONDS, CrashRecord, RecentRuns
from inferd.repository.placement import DevicePlacement
from inferd.repository.plan import ServedPlan
from inferd.repository.source.snapshots import Key

_ids = itertools.count(1)


class VersionState(enum.Enum):
    #: It is being warmed up in a worker. No request can find it yet.
    LOADING = enum.auto()
    #: It gives handles to requests.
    READY = enum.auto()
    #: It makes room for its successor. Requests with a handle finish, and new ones wait.
    PAUSED = enum.auto()
    #: Its plan file has been written to. It runs nothing more, and requests wait for its replacement.
    DAMAGED = enum.auto()
    #: No new request finds it. It stays until the last handle is released.
    DRAINING = enum.auto()
    #: No request has a handle, and it has given up its plans for good.
    UNLOADED = enum.auto()


class Event(enum.Enum):
    #: It may take requests: it is warm, or the successor that it paused for has failed.
    OPEN = enum.auto()
    #: Its load has failed.
    ABANDON = enum.auto()
    PAUSE = enum.auto()
    #: It has been replaced, or is no longer wanted.
    RETIRE = enum.auto()
    #: No request holds a handle.
    IDLE = enum.auto()
    DAMAGE = enum.auto()
    #: It keeps killing workers.
    SET_ASIDE = enum.auto()


#: An event that a state does not list is a fault in the daemon.
TRANSITIONS: Mapping[VersionState, Mapping[Event, VersionState]] = {
    VersionState.LOADING: {
        Event.OPEN: VersionState.READY,
        Event.ABANDON: VersionState.UNLOADED,
    },
    VersionState.READY: {
        Event.PAUSE: VersionState.PAUSED,
        Event.RETIRE: VersionState.DRAINING,
        Event.DAMAGE: VersionState.DAMAGED,
        Event.SET_ASIDE: VersionState.DRAINING,
    },
    VersionState.PAUSED: {
        Event.OPEN: VersionState.READY,
        Event.RETIRE: VersionState.DRAINING,
        Event.IDLE: VersionState.PAUSED,
        Event.DAMAGE: VersionState.DAMAGED,
    },
    VersionState.DAMAGED: {
        Event.RETIRE: VersionState.DRAINING,
        Event.IDLE: VersionState.DAMAGED,
    },
    VersionState.DRAINING: {
        Event.IDLE: VersionState.UNLOADED,
        Event.DAMAGE: VersionState.DRAINING,
        Event.SET_ASIDE: VersionState.DRAINING,
    },
    VersionState.UNLOADED: {},
}

_SERVING = (VersionState.READY, VersionState.PAUSED, VersionState.DAMAGED)

#: It is called after each change of state or of plans, with the event if there was one, and the plans given up.
Listener = Callable[["Version", Event | None, Sequence[ServedPlan]], None]


def is_on_demand(plan: ServedPlan, settings: ModelSettings) -> bool:
    """Whether the plan is in workers only while it is being used. With no cache, leaving would free nothing."""
    return settings.load == "on_demand" and plan.is_on_disk


@dataclass(frozen=True)
class Metadata:
    """What a version's side files say about it. It is replaced as a whole."""

    side_files: SideFiles
    #: This has each method's tensors as clients see them.
    interfaces: Mapping[str, Interface]

    @classmethod
    def of(cls, description: Description, side_files: SideFiles) -> "Metadata":
        """`config.pbtxt` describes the default method. Raises `ModelError` if it rules the model out."""
        default = description.method(None)
        interfaces = {
            method: Interface.of(signature, side_files.triton if method == default else TritonConfig())
            for method, signature in description.methods.items()
        }
        return cls(side_files, interfaces)


class VersionHandle:
    """A request's handle keeps its version alive, and keeps the metadata that the request was checked against."""

    __slots__ = ("metadata", "release", "version")

    def __init__(self, version: "Version", release: Callable[[], None]) -> None:
        self.version = version
        self.metadata = version.metadata
        #: The request calls this once, when its reply has been made.
        self.release = release


class Version:
    """One snapshot of a model's files in service: its state, its plans, its settings and its metadata.

    It is the only object that changes any of those. New files under the same number make another `Version`.
    """

    def __init__(
        self, key: Key, path: Path, plan: ServedPlan, settings: ModelSettings, metadata: Metadata, listener: Listener
    ) -> None:
        self.key = key
        self.name, self.number = key
        #: Unlike the key, this is never used again.
        self.id = next(_ids)
        #: This is in seconds since the epoch.
        self.created = int(time.time())
        self.path = path
        self.settings = settings
        self.metadata = metadata
        self.state = VersionState.LOADING
        #: This plan can answer every request. It uses a device only if the driver list leaves no other way.
        self.plan = plan
        #: This plan has steps on a device. The version can do without it, and drops it at its first fault.
        self.device_plan: ServedPlan | None = None
        self.placement = DevicePlacement()
        #: This is the furthest that any worker has come with half precision, if a driver offers that.
        self.half_precision: HalfVerdict | None = None
        self.recent = RecentRuns()
        #: Once this says what has gone wrong, no further run starts on it.
        self.failure: str | None = None
        self._crashes = CrashRecord()
        self._handles = 0
        self._listener = listener

    @property
    def description(self) -> Description:
        return self.plan.description

    @property
    def is_serving(self) -> bool:
        """Whether new requests find it, though they may have to wait."""
        return self.state in _SERVING

    @property
    def is_on_demand(self) -> bool:
        return is_on_demand(self.plan, self.settings)

    @property
    def is_in_use(self) -> bool:
        return self._handles > 0

    @property
    def plans(self) -> list[ServedPlan]:
        return [self.plan, self.device_plan] if self.device_plan else [self.plan]

    @property
    def main_plan(self) -> ServedPlan:
        """The plan that must stay loaded. While the driver list holds it on a device, `plan` is only a reserve."""
        return self.device_plan if self.device_plan and self.placement.is_ordered else self.plan

    @property
    def preferred_plan(self) -> ServedPlan:
        """The plan that answers a lone request."""
        shown = self.placement.shown
        return self.device_plan if self.device_plan and shown and shown.cause.is_in_favour else self.plan

    @property
    def has_known_shapes(self) -> bool:
        """Whether it can be measured. Invented sizes say little about what is faster at the real ones."""
        ports = (port for signature in self.description.methods.values() for port in signature.inputs)
        return bool(self.recent.shapes) or all(None not in port.shape for port in ports)

    def can_do_without(self, plan: ServedPlan) -> bool:
        """Whether the plan is, or was, its `device_plan`."""
        return plan.description.needs_device and not self.description.needs_device

    def max_rows(self, method: str) -> int:
        """Gives the most rows of a batch, which is 1 if requests are not joined."""
        return min(self.settings.max_batch, self.description.batching[method].max_rows)

    def max_batch_size(self, method: str, interface: Interface) -> int:
        """Gives what Triton's clients know by that name. It is 0 unless the first axis of every tensor is a batch."""
        if self.settings.max_batch > 1 and self.max_rows(method) > 1 and has_free_first_axes(interface.signature):
            return self.max_rows(method)
        return interface.max_batch_size

    # Requests.

    def acquire(self) -> VersionHandle:
        assert self.state is VersionState.READY
        self._handles += 1
        return VersionHandle(self, self._release)

    def _release(self) -> None:
        self._handles -= 1
        if self.state is not VersionState.READY:
            self._check_idle()

    # What the repository decides.

    def open(self) -> None:
        self._apply(Event.OPEN)

    def abandon(self) -> None:
        self._apply(Event.ABANDON)

    def pause(self) -> None:
        self._apply(Event.PAUSE)

    def retire(self) -> None:
        """Leaves a version alone that has stopped serving already."""
        if self.is_serving:
            self._apply(Event.RETIRE)
            self._check_idle()

    def replace_plan(self, plan: ServedPlan) -> None:
        """Takes a tuned plan of the same files. Requests that are waiting will run on it."""
        assert self.state is VersionState.READY
        old = self.plan
        self.plan = plan
        self._listener(self, None, [old])

    def renew(self, path: Path, side_files: SideFiles) -> None:
        """Follows files that have the same bytes, though perhaps another place or other side files."""
        if side_files != self.metadata.side_files:
            self.metadata = Metadata.of(self.description, side_files)
        self.path = path

    def reconfigure(self, settings: ModelSettings) -> bool:
        """Takes the settings that need no new load. Returns whether those were all."""
        wanted = self.metadata.side_files.triton.completed(settings)
        self.settings = wanted.loaded_as(self.settings)
        return self.settings == wanted

    # What the scheduler reports.

    def note_success(self) -> None:
        self._crashes.note_success()

    def note_crash(self, reason: str, now: float, was_kill: bool = False, is_second: bool = False) -> None:
        """Counts a worker that failed while it worked for this version. Too many set the version aside."""
        count = self._crashes.add(now, was_kill, is_second)
        if count >= self.settings.max_crashes:
            failure = f"set aside after it failed {count} workers in {CRASH_WINDOW_SECONDS} s; the last time, {reason}"
            self._fail(Event.SET_ASIDE, failure)

    def note_damage(self) -> None:
        """Notes that the file of `plan` has been written to."""
        self._fail(Event.DAMAGE, "its file in the cache was written to")

    # Devices.

    def place(self, verdict: Verdict, now: float, device_plan: ServedPlan | None = None) -> None:
        """Takes a verdict on its devices. The device plan that it has is dropped, and the one given is taken."""
        dropped = [self.device_plan] if self.device_plan else []
        self.placement = self.placement.settled(verdict, now)
        self.device_plan = device_plan
        self._listener(self, None, dropped)

    def reconsider_devices(self) -> None:
        self.placement = replace(self.placement, retry_at=0)

    def note_device_proof(self, is_proven: bool) -> None:
        if is_proven != self.placement.is_proven:
            self.placement = replace(self.placement, is_proven=is_proven)

    def note_half_precision(self, verdict: HalfVerdict) -> bool:
        """Takes one worker's verdict, and says whether that is news. Once half precision is dropped, it stays so."""
        known = self.half_precision
        if known and (known.is_final or verdict.cause in (known.cause, Cause.CHECKING)):
            return False
        self.half_precision = verdict
        return True

    # The table.

    def _expects(self, event: Event) -> bool:
        return event in TRANSITIONS[self.state]

    def _check_idle(self) -> None:
        if not self._handles and self._expects(Event.IDLE):
            self._apply(Event.IDLE)

    def _fail(self, event: Event, failure: str) -> None:
        """Faults are reported whenever they show. Only the first counts, and only in a state that expects it."""
        if not self.failure and self._expects(event):
            self.failure = failure
            self._apply(event)
            self._check_idle()

    def _apply(self, event: Event) -> None:
        """This is the only place where `state` changes."""
        assert self._expects(event), f"{self.name}: version {self.number} is {self.state.name}, and got {event.name}"
        self.state = TRANSITIONS[self.state][event]
        dropped = []
        if self.state is VersionState.UNLOADED:
            dropped = self.plans
            self.device_plan = None
        self._listener(self, event, dropped)
