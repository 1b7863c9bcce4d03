"""One request to a model, from its body to its reply, whatever route it came by."""

from collections.abc import Sequence
from time import monotonic
from types import TracebackType

from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import WithdrawnError
from inferd.graph import Array
from inferd.graph.model import Port
from inferd.http.request import Request
from inferd.http.response import Response
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.pacing import Bytes
from inferd.protocols.http.intake import Hold
from inferd.protocols.http.model_views import max_batch_size
from inferd.protocols.http.replies import best_classes
from inferd.scheduling import jobs
from inferd.server.failures import status_of
from inferd.server.service import Service

#: For the metrics only, as in nginx's logs.
_CLIENT_GONE = 499


class Call:
    """It follows the model through updates. As a context, it counts the request's outcome."""

    __slots__ = (
        "_address",
        "_arrived",
        "_changes",
        "_inference",
        "_rows",
        "_service",
        "hold",
        "interface",
        "labels",
        "method",
        "model",
        "signature",
    )

    def __init__(
        self, service: Service, request: Request, name: str, version: str | None, hold: Hold | None = None
    ) -> None:
        """With a `hold`, the body has been read already."""
        self._service = service
        self._address = (name, version)
        self._arrived = monotonic()
        self._find()
        self.hold = hold or Hold(request, service.held, self.model.name, self.model.settings.priority < NORMAL_PRIORITY)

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

    async def read(self) -> list[Bytes]:
        service = self._service
        service.dispatcher.check_room(self.model)
        content = await self.hold.read(service.catalog.config.server.max_request_size)
        self._arrived = monotonic()
        if self._changes != service.catalog.changes:
            self._find()
        return content

    async def infer(self, inputs: Sequence[ChunkedTensor], wishes: jobs.RequestOptions) -> jobs.Inference | None:
        """None if a version with another signature has taken over, for which the inputs must be made anew."""
        service = self._service
        interface = self.interface
        signature = self.signature
        if self._changes != service.catalog.changes:
            self._find()
        while self.interface is interface or (self.interface, self.signature) == (interface, signature):
            try:
                request = jobs.Request(self.method, inputs, self._arrived, wishes)
                self._inference = await service.dispatcher.infer(self.model, request)
                self._rows = inputs[0].shape[0] if self.max_batch_size else 1
                return self._inference
            except WithdrawnError:
                self._find()
        return None

    def classify(self, port: Port, array: Array, count: int) -> tuple[tuple[int, ...], list[str]]:
        return best_classes(port, array, count, bool(self.max_batch_size), self.labels)

    def reply(self, response: Response) -> Response:
        self.hold.count(sum(map(len, response.parts)))
        return response

    def _find(self) -> None:
        catalog = self._service.catalog
        self.model, self.method = catalog.find(*self._address)
        self._changes = catalog.changes
        self.signature = self.model.description.methods[self.method]
        self.interface, self.labels = self.model.interfaces[self.method], self.model.side_files.labels
