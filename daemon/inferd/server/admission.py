"""One request to a model, whichever protocol brought it.

A protocol uses it like this:

    with Call(service, name, version) as call:
        call.check_room()                    # Refuse early, before the body is read.
        ...                                  # Read the body, and count it in `call.reservation`.
        await call.bind(options)             # From here on, the version changes only if it breaks.
        outputs = await call.infer(inputs)   # Check the inputs against `call.interface` first, with `validation`.
    ...                                      # Send the reply, and then release the reservation.
"""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from time import monotonic
from types import TracebackType

from inferd.errors import BadRequestError, VersionFailedError
from inferd.graph import Array, ElementType
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.labels import OutputLabels
from inferd.pacing import Bytes
from inferd.repository.version import VersionHandle, VersionState
from inferd.scheduling.memory.held import MemoryReservation
from inferd.scheduling.open_tasks import OpenTask
from inferd.scheduling.requests import Inference, OutputSizes, PictureOrder, ReplyRoom, Request, RequestOptions
from inferd.server.failures import status_of
from inferd.server.service import Service
from inferd.server.task_series import TaskRecord
from inferd.server.tasks import task_of
from inferd.tasks.orders import Event, Order
from inferd.tasks.performer import TaskRequest
from inferd.tasks.vision.frames import FrameFormat
from inferd.tasks.vision.pipeline import VisionPipeline
from inferd.tasks.vision.results import PredictionOptions

#: Only the metrics show this status, which nginx uses in its logs.
_CLIENT_GONE = 499


class Call:
    """Admits one request, holds its version until its reply is made, and counts its outcome.

    It belongs to the protocol's task for that request. Cancelling that task takes the request out of its queue,
    or stops its run.
    """

    __slots__ = (
        "_arrived",
        "_handle",
        "_inference",
        "_metadata",
        "_model_name",
        "_number",
        "_options",
        "_rows",
        "_service",
        "interface",
        "method",
        "reservation",
        "version",
    )

    def __init__(
        self, service: Service, model_name: str, number: str | None, reservation: MemoryReservation | None = None
    ) -> None:
        """Raises `NotFoundError` or `UnavailableError` unless something serves as `NAME` or `NAME:METHOD`.

        A protocol that has read the body already passes the reservation that holds it.
        """
        self._service = service
        self._model_name = model_name
        self._number = number
        self._arrived = monotonic()
        self._handle: VersionHandle | None = None
        self._inference: Inference | None = None
        # Until `bind`, these only say what is likely to answer.
        self.version, self.method = service.router.find(model_name, number)
        self._metadata = self.version.metadata
        priority = self.version.settings.priority
        self.reservation = reservation or MemoryReservation(service.held, self.version.name, priority)

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            series = self._service.series_of(self.version)
            now = monotonic()
            if error is None and self._inference:
                series.add_success(self._inference, self._rows, now, now - self._arrived)
            elif error is not None:
                status = status_of(error) if isinstance(error, Exception) else _CLIENT_GONE
                series.add_failure(status, error, now - self._arrived)
        finally:
            if self._handle:
                self._handle.release()

    @property
    def labels(self) -> OutputLabels:
        return self._metadata.side_files.labels

    @property
    def has_batch(self) -> bool:
        """Whether the first axis of every tensor is a batch."""
        return self.version.max_batch_size(self.method, self._metadata.interfaces[self.method]) > 0

    def pipeline(self) -> VisionPipeline:
        """Says how the method takes pictures. Raises `SetupError` if it takes none, or if that is not known."""
        return self._service.pictures.get(self.version, self._metadata, self.method).pipeline

    def check_room(self) -> None:
        """Raises `DroppedError` if the request is sure to find its queue full."""
        # A queue of frames may still take a newer one.
        if self.version.settings.queue != "newest" and not self._is_split:
            self._service.scheduler.backlog.check_room(self.version)

    async def bind(self, options: RequestOptions) -> None:
        """Marks the request as whole, and takes a handle on the version that will answer it.

        A client that is slow to send must not keep a version in memory, so this comes after the body.
        """
        self._arrived = monotonic()
        self._options = options
        if options.sequence or self._is_split or not self.version.is_serving:
            self._route()
        if self.version.state is not VersionState.READY:
            await self._wait_for_ready_version()
        self._acquire()

    async def infer(
        self, inputs: Sequence[ChunkedTensor], encoded_size: Callable[[OutputSizes], int] | None = None
    ) -> Sequence[Array]:
        """Takes the inputs that `validation.inputs_for_model` gives, and gives the outputs as clients see them.

        `encoded_size` says how many bytes the protocol will make of the outputs, so that those are reserved too.
        """
        assert self._handle
        shapes = [tensor.shape for tensor in inputs]
        reply = ReplyRoom(self.reservation, encoded_size)
        request = Request(self.method, inputs, shapes, self._arrived, self._options, reply)
        try:
            self._inference = await self._service.scheduler.run(self._handle, request)
        except VersionFailedError:
            checked_against = self.interface
            await self._fail_over()
            if self.interface != checked_against:
                raise
            return await self.infer(inputs, encoded_size)
        self._rows = inputs[0].shape[0] if self.has_batch else 1
        return self.interface.outputs_for_client(self._inference.outputs)

    async def predict(
        self,
        picture: Sequence[Bytes],
        wanted: PredictionOptions,
        encoded_size: Callable[[OutputSizes], int] | None = None,
    ) -> Inference:
        """Takes the bytes of a picture's file, which only a worker decodes. Only the decoder `raw` gives outputs."""
        size = sum(map(len, picture))
        if not size:
            raise BadRequestError("expected a picture: as the body, or in a form as the file 'image'")
        return await self._on_picture(ChunkedTensor(ElementType.UINT8, (size,), picture), None, wanted, encoded_size)

    async def detect(self, frame: FrameFormat, pixels: Bytes, wanted: PredictionOptions) -> Array:
        """Takes a frame that Frigate has prepared, and gives its table of boxes."""
        inference = await self._on_picture(ChunkedTensor(frame.dtype, frame.shape, [pixels]), frame, wanted, None)
        return inference.outputs[0]

    async def perform(self, order: Order, sound: Sequence[Bytes] = ()) -> AsyncGenerator[Event, None]:
        """Gives the events of a task with text or speech, of which the last is a `Summary`.

        The task goes on only while its events are asked for. The caller closes the iterator, with `aclosing`.
        """
        assert self._handle
        version = self.version
        task_of(version, order.kind)
        task = OpenTask(version, TaskRequest(version.name, version.settings.text, version.settings.speech, order))
        inputs = [ChunkedTensor(ElementType.UINT8, (sum(map(len, sound)),), sound)] if sound else []
        request = Request(self.method, inputs, [], self._arrived, self._options, ReplyRoom(self.reservation), task=task)
        record = TaskRecord(self._arrived)
        try:
            async with aclosing(self._service.scheduler.perform(self._handle, request)) as steps:
                async for step in steps:
                    record.add(step, monotonic())
                    if task.is_over:
                        self._inference = record.inference
                        self._rows = 1
                        self._service.series_of(version).tasks.add(record)
                    for event in step.events:
                        yield event
        except VersionFailedError:
            if task.is_under_way:
                raise
            await self._fail_over()
            async with aclosing(self.perform(order, sound)) as events:
                async for event in events:
                    yield event

    async def _on_picture(
        self,
        picture: ChunkedTensor,
        frame: FrameFormat | None,
        wanted: PredictionOptions,
        encoded_size: Callable[[OutputSizes], int] | None,
    ) -> Inference:
        assert self._handle
        setup, pipeline = self._service.pictures.get(self.version, self._metadata, self.method, frame)
        reply = ReplyRoom(self.reservation, encoded_size)
        order = PictureOrder(setup, wanted)
        request = Request(self.method, [picture], pipeline.shapes, self._arrived, self._options, reply, order)
        try:
            self._inference = await self._service.scheduler.run(self._handle, request)
        except VersionFailedError:
            await self._fail_over()
            return await self._on_picture(picture, frame, wanted, encoded_size)
        self._rows = len(wanted.crops) or 1
        return self._inference

    @property
    def _is_split(self) -> bool:
        return self._number is None and self.version.settings.traffic is not None

    def _acquire(self) -> None:
        self._handle = self.version.acquire()
        self._metadata = self._handle.metadata
        #: The request's tensors must fit this.
        self.interface = self._metadata.interfaces[self.method]

    async def _wait_for_ready_version(self) -> None:
        while self.version.state is not VersionState.READY:
            request = Request(self.method, (), [], self._arrived, self._options, ReplyRoom(self.reservation))
            await self._service.scheduler.wait_for_change(self.version, request)
            self._route()

    async def _fail_over(self) -> None:
        """Exchanges the handle of a version that has broken for one on whatever serves in its place.

        No update leads here: only a version that keeps killing workers does, or one whose plan file is damaged.
        """
        assert self._handle
        self._handle.release()
        self._handle = None
        self._route()
        await self._wait_for_ready_version()
        self._acquire()

    def _route(self) -> None:
        """A sequence goes on where it started, also if the split of the traffic has changed since."""
        service = self._service
        sequence = self._options.sequence
        number = self._number
        if sequence and not sequence.start and number is None:
            versions = service.catalog.versions(self.version.name).values()
            if len(versions) > 1 and (home := service.scheduler.version_of_sequence(versions, sequence.id)):
                number = str(home.number)
        self.version, self.method = service.router.draw(self._model_name, number, sequence.id if sequence else None)
