"""What the front and its child processes say to each other. Each request gets one reply."""

from typing import Literal

import msgspec

from inferd.config import ModelSettings
from inferd.files import Sources, Stamp
from inferd.graph import ElementType
from inferd.planning.plan import Description, StepReport

SequenceId = int | str


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Slot(msgspec.Struct, frozen=True, array_like=True):
    """A tensor in shared memory."""

    dtype: ElementType
    shape: tuple[int, ...]
    offset: int


class Compile(Message, frozen=True):
    path: bytes
    settings: ModelSettings
    cache_dir: bytes
    cache_size: int
    seconds: float
    memory: int
    #: What this version is being served from, if it is.
    serving: Sources | None = None
    #: If given, the plan of these is wanted from the cache, whatever the files are now.
    earlier: Sources | None = None


class Compiled(Message, frozen=True):
    """Comes with the descriptor of the plan file."""

    description: Description
    sources: Sources
    stamps: dict[str, Stamp]
    was_cached: bool


class Unchanged(Message, frozen=True):
    """The files are those that are being served."""

    stamps: dict[str, Stamp]


class Refused(Message, frozen=True):
    reason: str
    stamps: dict[str, Stamp]
    #: Whether the same files might succeed another time.
    may_pass: bool


class Attach(Message, frozen=True):
    """A worker's first request. Comes with the descriptors of the shared memory for inputs and for outputs."""


class Ping(Message, frozen=True):
    pass


class Load(Message, frozen=True):
    """Comes with the descriptor of the plan file."""

    model: int
    settings: ModelSettings
    max_threads: int
    cpus: tuple[int, ...]
    #: By method, for the warm-up.
    likely_shapes: dict[str, list[tuple[int, ...]]]
    try_batches: bool


class Loaded(Message, frozen=True):
    #: By method, if that was asked: None if its requests may be joined, or else why not.
    batching: dict[str, str | None]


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
    inputs: list[Slot]
    turn: Turn | None
    threads: int
    cpus: tuple[int, ...]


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
    fault: Literal["request", "ours"]
    reason: str


_WithCompiler = Compile | Compiled | Unchanged | Refused
_WithWorker = Attach | Ping | Load | Loaded | Unload | Forget | Infer | Inferred | Explain | Explained | Done | Failed
AnyMessage = _WithCompiler | _WithWorker
