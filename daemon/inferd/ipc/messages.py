"""What the front and its child processes say to each other. Each request gets one reply."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from inferd.config import Config, ModelSettings
from inferd.files import Sources, Stamp
from inferd.graph import ElementType
from inferd.machine.cpus import Topology
from inferd.planning.cache import PlanCache
from inferd.planning.plan import Description, StepReport
from inferd.planning.verdict import Verdict

SequenceId = int | str
#: The spawner sends it back.
PING = b"ping"


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Slot(msgspec.Struct, frozen=True, array_like=True):
    """A tensor in shared memory."""

    dtype: ElementType
    shape: tuple[int, ...]
    offset: int


class CacheFolder(msgspec.Struct, frozen=True, array_like=True):
    path: bytes
    max_size: int

    @classmethod
    def of(cls, config: Config) -> "CacheFolder":
        return cls(bytes(config.cache.dir), int(config.cache.max_size))

    def open(self) -> PlanCache:
        return PlanCache(Path(os.fsdecode(self.path)), self.max_size)


class ForDevice(msgspec.Struct, frozen=True, array_like=True):
    """Asks for the second plan of a model that has been compiled."""

    sources: Sources
    topology: Topology
    #: By method.
    likely_shapes: dict[str, list[tuple[int, ...]]]
    #: If not, only a verdict that is remembered is wanted.
    may_measure: bool


class ForTuning(msgspec.Struct, frozen=True, array_like=True):
    """Asks for the tuned plan of a model that has been compiled."""

    sources: Sources
    #: By method.
    likely_shapes: dict[str, list[tuple[int, ...]]]
    #: The most bytes that its weights may have.
    room: int


class Compile(Message, frozen=True):
    path: bytes
    settings: ModelSettings
    cache: CacheFolder
    seconds: float
    memory: int
    #: What this version is being served from, if it is.
    serving: Sources | None = None
    #: If given, the plan of these is wanted from the cache, whatever the files are now.
    earlier: Sources | None = None
    #: If given, the reply has the tails of the files whose digests are not among these.
    known_digests: frozenset[str] | None = None
    may_be_tuned: bool = True
    for_device: ForDevice | None = None
    for_tuning: ForTuning | None = None


class Compiled(Message, frozen=True):
    """Comes with the descriptor of the plan file."""

    description: Description
    sources: Sources
    stamps: dict[str, Stamp]
    was_cached: bool
    #: Both are by the name of a file.
    checksums: dict[str, list[str]]
    tails: dict[str, str | None]


class Placed(Message, frozen=True):
    """If it has a description, it comes with the descriptor of the plan file."""

    verdict: Verdict
    description: Description | None


class Unchanged(Message, frozen=True):
    """The files are those that are being served."""

    stamps: dict[str, Stamp]
    checksums: dict[str, list[str]]


class Refused(Message, frozen=True):
    reason: str
    stamps: dict[str, Stamp]
    #: Whether the same files might succeed another time.
    may_pass: bool


class Attach(Message, frozen=True):
    """A worker's first request. Comes with the descriptors of the shared memory for inputs and for outputs.

    A third is the socket of the process's next lane.
    """


class Ping(Message, frozen=True):
    pass


class Load(Message, frozen=True):
    """Comes with the descriptor of the plan file."""

    model: int
    settings: ModelSettings
    cache: CacheFolder
    max_threads: int
    cpus: tuple[int, ...]
    #: By method, for the warm-up.
    likely_shapes: dict[str, list[tuple[int, ...]]]


class Unload(Message, frozen=True):
    model: int


class Turn(msgspec.Struct, frozen=True, array_like=True):
    """A request's place in a sequence."""

    sequence: SequenceId
    is_first: bool
    is_last: bool


class Forget(Message, frozen=True):
    model: int
    sequence: SequenceId


class Infer(Message, frozen=True):
    model: int
    method: str
    #: Those of each run in turn, and so are the outputs.
    inputs: list[Slot]
    runs: int
    turn: Turn | None
    threads: int
    #: None of them leaves the process where it is.
    cpus: tuple[int, ...]


class Check(Message, frozen=True):
    """A copy of a request, for which a device is compared with the CPU. The reply has no outputs."""

    model: int
    method: str
    inputs: list[Slot]


class Inferred(Message, frozen=True):
    outputs: list[Slot]
    #: By driver.
    seconds: dict[str, float]


class Explain(Message, frozen=True):
    model: int
    method: str
    shapes: list[tuple[int, ...]] | None


class Explained(Message, frozen=True):
    steps: list[StepReport]


class Done(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    fault: Literal["request", "ours", "wrong"]
    reason: str


_WithCompiler = Compile | Compiled | Placed | Unchanged | Refused
_ToWorker = Attach | Ping | Load | Unload | Forget | Infer | Check | Explain
_FromWorker = Inferred | Explained | Done | Failed
AnyMessage = _WithCompiler | _ToWorker | _FromWorker
