"""A compiled model as the front holds it."""

import enum
import itertools
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from inferd.config import ModelSettings
from inferd.files import Sources
from inferd.modelfiles.interface import Interface
from inferd.modelfiles.side_files import SideFiles
from inferd.modelfiles.triton_config import TritonConfig
from inferd.planning.plan import Description
from inferd.scheduling.faults import BackOff, CrashRecord
from inferd.scheduling.offload import Offload

#: A plan may have no step at all.
_MIN_SECONDS = 1e-6
_ids = itertools.count(1)


class Phase(enum.Enum):
    NEW = enum.auto()
    #: Its requests run. One that has been replaced stays so until it has finished them.
    OPEN = enum.auto()
    #: Its requests wait, for it or for what replaces it.
    PAUSED = enum.auto()
    CLOSED = enum.auto()


@dataclass(eq=False)
class ServedModel:
    name: str
    version: int
    path: Path
    sources: Sources
    settings: ModelSettings
    description: Description
    #: Of the plan file.
    descriptor: int
    was_cached: bool
    #: The loader replaces them as a whole, with `set_side_files`.
    side_files: SideFiles = field(default_factory=SideFiles)
    #: By method.
    interfaces: dict[str, Interface] = field(default_factory=dict)
    id: int = field(default_factory=lambda: next(_ids))
    phase: Phase = Phase.NEW
    #: By method: the input shapes of the last request that succeeded.
    last_shapes: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    #: By method: about how long such a request runs.
    last_seconds: dict[str, float] = field(default_factory=dict)
    crashes: CrashRecord = field(default_factory=CrashRecord)
    #: For loading it in further workers.
    back_off: BackOff = field(default_factory=BackOff)
    offload: Offload = field(default_factory=Offload)

    def __post_init__(self) -> None:
        self._checked, status = self._plan_stamp(), os.fstat(self.descriptor)
        #: A plan that is in no cache takes memory for all of its file.
        self.weight_bytes = self.description.footprint.packed_weights if status.st_nlink else status.st_size

    @property
    def resident(self) -> "ServedModel":
        """The plan that must stay loaded. While the list holds a model on a device, its own is in reserve."""
        return self.offload.twin if self.offload.twin and self.offload.is_ordered else self

    @property
    def preferred(self) -> "ServedModel":
        """The plan that answers a lone request."""
        shown = self.offload.shown
        return self.offload.twin if self.offload.twin and shown and shown.cause.is_in_favour else self

    def max_rows(self, method: str) -> int:
        """Of a batch. It is 1 if requests are not joined."""
        return min(self.settings.max_batch, self.description.batching[method].max_rows)

    def set_side_files(self, side_files: SideFiles) -> None:
        """`config.pbtxt` describes the default method. Raises `ModelError` if it rules the model out."""
        default = self.description.method(None)
        self.interfaces = {
            method: Interface.of(signature, side_files.triton if method == default else TritonConfig())
            for method, signature in self.description.methods.items()
        }
        self.side_files = side_files

    def make_twin(self, description: Description, descriptor: int) -> "ServedModel":
        """It has the same id, and shares what is learned about shapes."""
        return replace(
            self, description=description, descriptor=descriptor, phase=Phase.NEW, back_off=BackOff(), offload=Offload()
        )

    def carry_on_from(self, earlier: "ServedModel") -> None:
        """For a new plan of the same version, which keeps its record of crashes and its standing with the devices."""
        assert not earlier.offload.twin
        self.path = earlier.path
        self.settings = earlier.settings
        self.crashes = earlier.crashes
        self.offload = replace(earlier.offload)

    @property
    def has_known_shapes(self) -> bool:
        """Invented sizes say little about what is faster at the real ones."""
        ports = (port for signature in self.description.methods.values() for port in signature.inputs)
        return bool(self.last_shapes) or all(None not in port.shape for port in ports)

    @property
    def is_damaged(self) -> bool:
        """Whether something has written to the plan file since its checksum was checked."""
        return self._plan_stamp() != self._checked

    def note_run(self, method: str, shapes: list[tuple[int, ...]], seconds: float) -> None:
        if self.last_shapes.get(method) == shapes:  # one slow run has most likely been interrupted
            seconds = min(seconds, 2 * self.last_seconds.get(method, seconds))
        self.last_shapes[method] = shapes
        self.last_seconds[method] = max(seconds, _MIN_SECONDS)

    def close(self) -> None:
        self.phase = Phase.CLOSED
        os.close(self.descriptor)
        self.descriptor = -1

    def _plan_stamp(self) -> tuple[int, int] | None:
        try:
            status = os.fstat(self.descriptor)
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns
