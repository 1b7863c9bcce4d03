"""What the scheduler takes and gives. No protocol's type reaches this far."""

from collections.abc import Callable, Sequence

import msgspec

from inferd.graph import Array
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.repository.history import Shapes
from inferd.scheduling.memory.held import MemoryReservation
from inferd.scheduling.open_tasks import OpenTask
from inferd.scheduling.sequences import SequenceRequest
from inferd.tasks.orders import Event
from inferd.tasks.vision.results import PictureResult, PredictionOptions
from inferd.tasks.vision.setup import PictureSetup


class RequestOptions(msgspec.Struct, frozen=True):
    """What a client says about the scheduling of its request."""

    sequence: SequenceRequest | None = None
    #: For these two, 0 stands for the model's own setting. The timeout is in seconds.
    priority: int = 0
    timeout: float = 0


class PictureOrder(msgspec.Struct, frozen=True):
    """Says that a request's only input is a picture, as a file or a frame, and what is wanted of it."""

    setup: PictureSetup
    wanted: PredictionOptions


#: Each output has so many elements, of so many bytes.
OutputSizes = Sequence[tuple[int, int]]


class ReplyRoom(msgspec.Struct, frozen=True):
    """How a request's reply is reserved before it is made."""

    reservation: MemoryReservation
    #: It gives what the protocol will make of outputs of these sizes, beside a copy of them.
    encoded_size: Callable[[OutputSizes], int] | None = None

    def size_of(self, outputs: OutputSizes) -> int:
        copies = sum(count * itemsize for count, itemsize in outputs)
        return copies + (self.encoded_size(outputs) if self.encoded_size else 0)

    def reserve(self, size: int) -> None:
        self.reservation.reserve_reply(size)


class Request(msgspec.Struct, frozen=True):
    """One request that has been checked against its version."""

    method: str
    inputs: Sequence[ChunkedTensor]
    #: The method gets inputs of these shapes. For a picture, they are not those of `inputs`.
    shapes: Shapes
    #: This is on the monotonic clock.
    arrived: float
    options: RequestOptions
    reply: ReplyRoom
    picture: PictureOrder | None = None
    #: If this is set, the request is for that task's next step.
    task: OpenTask | None = None

    @property
    def has_crops(self) -> bool:
        return bool(self.picture and self.picture.wanted.crops)


class Inference(msgspec.Struct, frozen=True):
    """A request's answer, and what it cost."""

    outputs: list[Array]
    #: A picture's file has one of these, or one for each crop.
    pictures: list[PictureResult]
    queue_seconds: float
    #: This has the time in each driver. Of a batch or a bundle, it is this request's share.
    compute_seconds: dict[str, float]
    threads: int
    #: This is false for all but the first request of a batch.
    leads_run: bool
    #: One step of a task gives these in the place of outputs.
    events: Sequence[Event] = ()
