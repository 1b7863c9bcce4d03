"""What the front and its child processes say to each other. Each request gets one reply.

Before its reply, a worker may ask for memory. The front answers that with `Done`, or with `Failed` to refuse.
"""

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
from inferd.planning.verdict import HalfVerdict, Verdict
from inferd.tasks.performer import TaskRequest
from inferd.tasks.steps import Progress
from inferd.tasks.vision.results import PictureResult, PredictionOptions
from inferd.tasks.vision.setup import PictureSetup

SequenceId = int | str
#: For each method, these are the input shapes of a real request.
LikelyShapes = dict[str, list[tuple[int, ...]]]
#: The spawner sends this back to show that it is alive.
PING = b"ping"
#: The spawner adds this to the exit code of a child that the kernel has killed for lack of memory.
OUT_OF_MEMORY = b" oom"
#: Outputs up to this size are counted once they are there. Larger ones are reserved first.
SMALL_REPLY_BYTES = 2**18


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A request or a reply. Its class's name is its tag on the wire."""


class CacheFolder(msgspec.Struct, frozen=True, array_like=True):
    """Tells a child process where the cache is."""

    path: bytes
    max_size: int

    @classmethod
    def of(cls, config: Config) -> "CacheFolder":
        return cls(bytes(config.cache.dir), int(config.cache.max_size))

    def open(self) -> PlanCache:
        return PlanCache(Path(os.fsdecode(self.path)), self.max_size)


# To a compiler.


class Build(Message, frozen=True):
    """Asks for the plan of the files as they are now, from the cache if it is there."""

    #: If the files still have these digests, the reply is `Unchanged`.
    serving: Sources | None
    #: The reply has the tails of the files whose digests are not among these.
    known_digests: frozenset[str]
    is_compact: bool = False


class Restore(Message, frozen=True):
    """Asks for the cached plan of files as they once were, whatever they are now."""

    sources: Sources
    is_compact: bool = False


class Tune(Message, frozen=True):
    """Asks for the tuned plan of a version that is serving."""

    sources: Sources
    likely_shapes: LikelyShapes
    #: Its weights may have this many bytes.
    room: int


class Place(Message, frozen=True):
    """Asks whether a device should run a version, and for the plan if so."""

    sources: Sources
    topology: Topology
    likely_shapes: LikelyShapes
    #: If this is false, only a verdict that the cache remembers is wanted.
    may_measure: bool


Order = Build | Restore | Tune | Place


class Compile(Message, frozen=True):
    """A compiler's only request: one order for one model, with the limits of time and memory."""

    path: bytes
    settings: ModelSettings
    cache: CacheFolder
    seconds: float
    #: This bounds its whole data segment.
    memory: int
    #: It may grow by this much.
    reserved: int
    order: Order


# From a compiler.


class Compiled(Message, frozen=True):
    """A plan. The descriptor of its file comes with the message."""

    description: Description
    sources: Sources
    stamps: dict[str, Stamp]
    was_cached: bool
    #: These two are keyed by a file's name.
    checksums: dict[str, list[str]]
    tails: dict[str, str | None]


class Placed(Message, frozen=True):
    """A verdict on devices. If there is a description, the descriptor of the plan file comes with the message."""

    verdict: Verdict
    description: Description | None


class Unchanged(Message, frozen=True):
    """The files are those that are being served."""

    stamps: dict[str, Stamp]
    checksums: dict[str, list[str]]


class Refused(Message, frozen=True):
    """The order cannot be met."""

    reason: str
    stamps: dict[str, Stamp]
    #: This is true if the same files might succeed another time.
    is_transient: bool
    lacks_memory: bool = False


# To a worker. `plan` is always the id of a `ServedPlan`.


class Slot(msgspec.Struct, frozen=True, array_like=True):
    """A tensor in shared memory."""

    dtype: ElementType
    shape: tuple[int, ...]
    offset: int


class Attach(Message, frozen=True):
    """A worker's first request. The descriptors of its shared memory for inputs and for outputs come with it.

    If there is a third, it is the socket of a further worker, which is to run as a thread of the same process.
    """


class Ping(Message, frozen=True):
    """Asks only whether the worker is alive."""


class Load(Message, frozen=True):
    """Has a plan mapped and warmed up. The descriptor of its file comes with the message."""

    plan: int
    settings: ModelSettings
    cache: CacheFolder
    max_threads: int
    cpus: tuple[int, ...]
    #: If this is None, there is no warm-up.
    likely_shapes: LikelyShapes | None


class Unload(Message, frozen=True):
    plan: int


class Tidy(Message, frozen=True):
    """Ends a period of `HighWater`, and has the memory given back that it did not need."""

    #: If this is true, other work is waiting for memory, and all that can go does.
    is_pressing: bool


class SetUpPictures(Message, frozen=True):
    """Tells how a method takes pictures. Labels can be large, so they are sent once and not with each picture."""

    plan: int
    method: str
    setup: PictureSetup


class Pictures(msgspec.Struct, frozen=True, array_like=True):
    """Says that each input is one request's picture, and what its client wants to know."""

    #: This tells which of the method's setups applies.
    source: str
    wanted: list[PredictionOptions]


class Turn(msgspec.Struct, frozen=True, array_like=True):
    """A request's place in a sequence."""

    sequence: SequenceId
    is_first: bool
    is_last: bool


class Forget(Message, frozen=True):
    """Has a sequence's state dropped."""

    plan: int
    sequence: SequenceId


class Infer(Message, frozen=True):
    """Has a method run, on tensors or on pictures."""

    plan: int
    method: str
    #: The inputs of each run follow those of the run before, and so do the outputs.
    inputs: list[Slot]
    runs: int
    turn: Turn | None
    threads: int
    #: If this is empty, the process stays on the cores that it has.
    cpus: tuple[int, ...]
    pictures: Pictures | None = None
    #: If a worker has dropped half precision for this version, all others follow.
    half_dropped: HalfVerdict | None = None


class Advance(Message, frozen=True):
    """Has a task with text or speech make its next step."""

    plan: int
    task: int
    #: Only the first step has a request, and perhaps the bytes of its sound.
    request: TaskRequest | None
    inputs: list[Slot]
    #: The other fields are as in `Infer`.
    threads: int
    cpus: tuple[int, ...]
    half_dropped: HalfVerdict | None = None


class Abandon(Message, frozen=True):
    """Has a task dropped before its end."""

    plan: int
    task: int


class Check(Message, frozen=True):
    """Has a device compared with the CPU, on a copy of a request. The reply has no outputs."""

    plan: int
    method: str
    inputs: list[Slot]
    pictures: Pictures | None


class Explain(Message, frozen=True):
    """Asks for a method's steps, with their work at these input shapes."""

    plan: int
    method: str
    shapes: list[tuple[int, ...]] | None


# From a worker.


class Inferred(Message, frozen=True):
    """The outputs of an `Infer`, and what was found in each of its pictures or crops."""

    outputs: list[Slot]
    #: This has the time that was spent in each driver.
    seconds: dict[str, float]
    pictures: list[PictureResult] = []
    half_precision: HalfVerdict | None = None


class Advanced(Message, frozen=True):
    progress: Progress
    half_precision: HalfVerdict | None = None


class Reserve(Message, frozen=True):
    """Asks for a larger allowance."""

    total: int
    #: The run would need at least this much in a worker that had yet to prepare its plan.
    need: int


class ReserveReply(Message, frozen=True):
    """Asks whether the front has room for a run's outputs."""

    #: Each output has so many elements, of so many bytes.
    sizes: list[tuple[int, int]]


class Holding(msgspec.Struct, frozen=True, array_like=True):
    """The bytes that a plan holds in one worker, beside its weights."""

    #: This includes what the drivers have prepared.
    activations: int = 0
    state: int = 0
    #: The activations do not shrink below this while the plan stays warm.
    at_rest: int = 0


class Holdings(Message, frozen=True):
    """The reply to a `Load` or a `Tidy`."""

    plans: dict[int, Holding]


class Explained(Message, frozen=True):
    steps: list[StepReport]


class Done(Message, frozen=True):
    """The reply to a request that has no result."""


class Failed(Message, frozen=True):
    """The request has failed, and the worker goes on."""

    fault: Literal["request", "too large", "ours", "wrong", "stopped", "refused"]
    reason: str


_WithCompiler = Compile | Compiled | Placed | Unchanged | Refused
_ToWorker = Attach | Ping | Load | Unload | Tidy | SetUpPictures | Forget | Infer | Advance | Abandon | Check | Explain
_FromWorker = Inferred | Advanced | Reserve | ReserveReply | Holdings | Explained | Done | Failed
AnyMessage = _WithCompiler | _ToWorker | _FromWorker
