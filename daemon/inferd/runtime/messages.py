"""What the front and its child processes say to each other. Each request gets one reply."""

from typing import Literal

import msgspec

from inferd.config import ModelSettings
from inferd.files import Stamp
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


class Compiled(Message, frozen=True):
    """Comes with the descriptor of the plan file."""

    description: Description
    sources: dict[str, str | None]
    stamps: dict[str, Stamp]
    was_cached: bool


class Refused(Message, frozen=True):
    reason: str
    stamps: dict[str, Stamp]


class Attach(Message, frozen=True):
    """A worker's first request. Comes with the descriptors of the shared memory for inputs and for outputs."""


class Load(Message, frozen=True):
    """Comes with the descriptor of the plan file."""

    model: int
    settings: ModelSettings


class Unload(Message, frozen=True):
    model: int


class Turn(msgspec.Struct, frozen=True, array_like=True):
    """A request's place in a sequence."""

    sequence: SequenceId
    is_first: bool
    is_last: bool
    #: Other sequences, whose state can go.
    expired: list[SequenceId]


class Infer(Message, frozen=True):
    model: int
    method: str
    inputs: list[Slot]
    turn: Turn | None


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


AnyMessage = (
    Compile | Compiled | Refused | Attach | Load | Unload | Infer | Inferred | Explain | Explained | Done | Failed
)
