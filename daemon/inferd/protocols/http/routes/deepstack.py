"""DeepStack's object detection, as Frigate and Home Assistant call it."""

import time
from urllib.parse import parse_qsl

import msgspec
from aiohttp import hdrs
from aiohttp.web import BaseRequest

from inferd.errors import NotFoundError, SetupError, UnavailableError
from inferd.protocols.http.body import Body
from inferd.protocols.http.json_text import MAX_BYTES
from inferd.protocols.http.response import Response, json_response
from inferd.protocols.http.router import Router
from inferd.protocols.http.state import HttpState
from inferd.protocols.http.uploads import Upload, number_in, read_upload
from inferd.scheduling.memory.held import MemoryReservation
from inferd.scheduling.requests import RequestOptions
from inferd.server.admission import Call
from inferd.server.service import Service
from inferd.tasks.vision.pipeline import finds_boxes
from inferd.tasks.vision.predictions import PredictionOptions

_KEY_FIELD = b"api_key="


class DeepStackRoutes:
    """Puts the picture route's boxes into DeepStack's form."""

    def __init__(self, service: Service, state: HttpState) -> None:
        self._state = state
        self._service = service

    def add_to(self, router: Router) -> None:
        router.add("POST", "/v1/vision/detection", self._detect)
        router.add("POST", "/v1/vision/custom/list", self._list)
        router.add("POST", "/v1/vision/custom/{name}", self._detect)

    async def _list(self, request: BaseRequest) -> Response:
        await self._admitted(request)
        return json_response({"success": True, "models": self._detectors()})

    async def _detect(self, request: BaseRequest, name: str | None = None) -> Response:
        """Frigate stops at the first prediction that it has no use for, and has room for 20."""
        upload, reservation = await self._admitted(request)
        settings = self._service.config.deepstack
        with Call(self._service, name or settings.model or self._only_detector(), None, reservation) as call:
            started = time.monotonic()
            await call.bind(RequestOptions())
            pipeline = call.pipeline()
            if not pipeline.finds_boxes:
                raise SetupError(f"model '{call.version.name}' finds no boxes")
            if not pipeline.labels:
                raise SetupError(
                    f"model '{call.version.name}' has no labels: give it a labels.txt, or set its key 'labels'"
                )
            threshold = number_in(upload.fields, "min_confidence", 0, 1)
            if threshold is None:
                threshold = max(settings.min_confidence, pipeline.stated_threshold or 0)
            allowed = frozenset(label.lower() for label in settings.labels)
            wanted = PredictionOptions(settings.max_predictions, threshold, allowed)
            found = (await call.predict(upload.picture, wanted)).predictions
            boxes = [
                {key: value for key, value in msgspec.structs.asdict(each).items() if key != "index"} for each in found
            ]
            milliseconds = round((time.monotonic() - started) * 1e3)
            return json_response({"success": True, "predictions": boxes, "inferenceMs": milliseconds})

    async def _admitted(self, request: BaseRequest) -> tuple[Upload, MemoryReservation]:
        """Checks the token before any model is looked up, so that a stranger learns nothing about them."""
        reservation = MemoryReservation(self._service.held, "")
        upload = await read_upload(request, reservation, self._service.config.server.max_request_size)
        gate = self._state.gate
        if gate.wants_token and not gate.has_token(request.headers.get(hdrs.AUTHORIZATION, "")):
            # A request with no file has its fields encoded as a URL's are, whatever its Content-Type says.
            plain = {} if upload.fields else dict(parse_qsl(_start_of(upload, MAX_BYTES).decode("latin-1")))
            gate.check_key(upload.fields.get("api_key") or plain.get("api_key", "").encode())
        if _start_of(upload, len(_KEY_FIELD)) == _KEY_FIELD:
            upload.picture = []  # An error quotes the start of what is no picture, and a token must not be logged.
        return upload, reservation

    def _detectors(self) -> list[str]:
        names = sorted({version.name for version in self._service.catalog.all_versions()})
        return [
            version.name
            for version, method in map(self._service.router.find, names)
            if finds_boxes(version.description.methods[method], version.settings.image)
        ]

    def _only_detector(self) -> str:
        if len(names := self._detectors()) > 1:
            raise SetupError(f"there are several detectors: set deepstack.model to one of {names}")
        if not self._service.repository.is_ready:  # Another detector may be among them.
            raise UnavailableError("models are still loading")
        if not names:
            raise NotFoundError(
                "no model that is served finds boxes; for one that does not say so, set its image.decoder"
            )
        return names[0]


def _start_of(upload: Upload, size: int) -> bytes:
    picture = Body(upload.picture)
    return b"".join(picture.take(min(size, len(picture))))
