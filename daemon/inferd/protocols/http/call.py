"""One request to a model, from its body to its reply, whatever route it came by."""

from collections.abc import Sequence
from time import monotonic
from types import TracebackType

from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import WithdrawnError
from inferd.graph import Array
from inferd.graph.model import Port
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.protocols.http.model_views import max_batch_size
from inferd.protocols.http.replies import best_classes
from inferd.protocols.http.reservation import MemoryReservation
from inferd.scheduling import jobs
from inferd.server.failures import status_of
from inferd.server.service import Service

#: Only the metrics show this status, which nginx uses in its logs.
_CLIENT_GONE = 499


class Call:
    """One route's handle on a model, which it follows through updates. As a context, it counts the outcome."""

    __slots__ = (
        "_address",
        "_arrived",
        "_changes",
        "_inference",
        "_options",
        "_rows",
        "_service",
        "interface",
        "labels",
        "method",
        "model",
        "reservation",
        "signature",
    )

    def __init__(
        self, service: Service, name: str, version: str | None, reservation: MemoryReservation | None = None
    ) -> None:
        """A route that has read its body already passes the reservation that holds it."""
        self._service = service
        self._address = (name, version)
        self._arrived = monotonic()
        self._find()
        self.reservation = reservation or MemoryReservation(
            service.held, self.model.name, self.model.settings.priority < NORMAL_PRIORITY
        )

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        series = self._service.series_of(self.model)
        now = monotonic()
        if error is None:
            series.add_success(self._inference, self._rows, now, now - self._arrived)
        else:
            series.add_failure(
                status_of(error) if isinstance(error, Exception) else _CLIENT_GONE, error, now - self._arrived
            )

    @property
    def max_batch_size(self) -> int:
        return max_batch_size(self.model, self.method, self.interface)

    def check_room(self) -> None:
        """Raises `DroppedError` if the request would be turned away, so that its body need not be read."""
        self._service.dispatcher.check_room(self.model)

    def bind(self, options: jobs.RequestOptions) -> None:
        """Marks the request as arrived, and takes the version that serves now."""
        self._options = options
        self._arrived = monotonic()
        if self._changes != self._service.catalog.changes:
            self._find()

    async def infer(self, inputs: Sequence[ChunkedTensor]) -> jobs.Inference | None:
        """Returns None if a version with another signature has taken over, for which the inputs must be made anew."""
        service = self._service
        interface = self.interface
        signature = self.signature
        if self._changes != service.catalog.changes:
            self._find()
        while self.interface is interface or (self.interface, self.signature) == (interface, signature):
            try:
                request = jobs.Request(self.method, inputs, self._arrived, self._options)
                self._inference = await service.dispatcher.infer(self.model, request)
                self._rows = inputs[0].shape[0] if self.max_batch_size else 1
                return self._inference
            except WithdrawnError:
                self._find()
        return None

    def classify(self, port: Port, array: Array, count: int) -> tuple[tuple[int, ...], list[str]]:
        return best_classes(port, array, count, bool(self.max_batch_size), self.labels)

    def _find(self) -> None:
        catalog = self._service.catalog
        self.model, self.method = catalog.find(*self._address)
        self._changes = catalog.changes
        self.signature = self.model.description.methods[self.method]
        self.interface = self.model.interfaces[self.method]
        self.labels = self.model.side_files.labels
