"""One request to a model, from its body to its reply, whatever route it came by."""

import asyncio
from collections.abc import Sequence
from time import monotonic
from types import TracebackType

from inferd.api.failures import status_of
from inferd.api.intake import Hold
from inferd.api.service import Service
from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import DroppedError, WithdrawnError
from inferd.http.request import Request
from inferd.http.response import Response
from inferd.pacing import Bytes
from inferd.runtime.pieces import Pieces
from inferd.scheduling import jobs

#: For the metrics only, as in nginx's logs.
_CLIENT_GONE = 499


class Call:
    """It follows the model through updates. As a context, it counts the request's outcome."""

    __slots__ = ("_address", "_arrived", "_changes", "_inference", "_service", "hold", "method", "model", "signature")

    def __init__(self, service: Service, request: Request, name: str, version: str | None) -> None:
        self._service, self._address = service, (name, version)
        self._find()
        self.hold = Hold(request, service.held, self.model.name, self.model.settings.priority < NORMAL_PRIORITY)

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        series = self._service.series_of(self.model)
        if error is None:
            series.add_success(self._inference, monotonic() - self._arrived)
        elif isinstance(error, asyncio.CancelledError):
            series.add_failure(_CLIENT_GONE)
        elif isinstance(error, Exception):
            series.add_failure(status_of(error), error.cause if isinstance(error, DroppedError) else None)

    async def read(self) -> list[Bytes]:
        service = self._service
        service.dispatcher.check_room(self.model)
        content = await self.hold.read(service.catalog.config.server.max_request_size)
        self._arrived = monotonic()
        if self._changes != service.catalog.changes:
            self._find()
        return content

    async def infer(self, inputs: Sequence[Pieces], wishes: jobs.Wishes) -> jobs.Inference | None:
        """None if a version with another signature has taken over, for which the inputs must be made anew."""
        service, signature = self._service, self.signature
        if self._changes != service.catalog.changes:
            self._find()
        while self.signature is signature or self.signature == signature:
            try:
                request = jobs.Request(self.method, inputs, self._arrived, wishes)
                self._inference = await service.dispatcher.infer(self.model, request)
                return self._inference
            except WithdrawnError:
                self._find()
        return None

    def reply(self, response: Response) -> Response:
        self.hold.count(sum(map(len, response.parts)))
        return response

    def _find(self) -> None:
        catalog = self._service.catalog
        (self.model, self.method), self._changes = catalog.find(*self._address), catalog.changes
        self.signature = self.model.description.methods[self.method]
