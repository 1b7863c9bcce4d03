"""A picture in, labels or boxes out."""

from aiohttp.web import BaseRequest

from inferd.protocols.http.response import Response, json_response
from inferd.protocols.http.router import Router
from inferd.protocols.http.sequences import sequence_in_query
from inferd.protocols.http.uploads import number_in, read_upload
from inferd.scheduling.requests import RequestOptions
from inferd.server.admission import Call
from inferd.server.service import Service
from inferd.tasks.vision.predictions import PredictionOptions, report

_MAX_PREDICTIONS = 10_000


class PictureRoutes:
    """The routes that take a picture. They pass its bytes on unread, and keep no state of their own."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, router: Router) -> None:
        router.add("POST", "/v1/models/{name}/predict", self._predict)
        router.add("POST", "/v1/models/{name}/versions/{version}/predict", self._predict)

    async def _predict(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        with Call(self._service, name, version) as call:
            call.pipeline()  # A model that takes no picture is refused before the body is read.
            call.check_room()
            upload = await read_upload(request, call.reservation, self._service.config.server.max_request_size)
            query = dict(request.query.items())
            values: dict[str, str | bytes] = {**upload.fields, **query}
            top = number_in(values, "top", 1, _MAX_PREDICTIONS)
            wanted = PredictionOptions(int(top) if top else None, number_in(values, "min_confidence", 0, 1))
            await call.bind(RequestOptions(sequence_in_query(query)))
            result = await call.predict(upload.picture, wanted)
            return json_response(report(name, call.version.number, result.predictions, result.framing))
