"""The Open Inference Protocol's routes for one model."""

from functools import partial

from aiohttp.web import BaseRequest

from inferd.protocols.http import model_views
from inferd.protocols.http.envelope import JSON_LENGTH, parse_envelope
from inferd.protocols.http.inference import decode_tensors
from inferd.protocols.http.intake import read_body
from inferd.protocols.http.replies import best_classes, encode_reply, encoded_size
from inferd.protocols.http.response import Response, json_response
from inferd.protocols.http.router import Router
from inferd.protocols.http.state import HttpState
from inferd.server.admission import Call
from inferd.server.service import Service


class ModelRoutes:
    """Inference, and what can be asked about a model. They keep no state of their own."""

    def __init__(self, service: Service, state: HttpState) -> None:
        self._state = state
        self._service = service
        self._catalog = service.catalog
        self._router = service.router

    def add_to(self, router: Router) -> None:
        router.add("GET", "/v2/models/stats", self._statistics)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            router.add("POST", f"{model}/infer", self._infer)
            router.add("GET", model, self._metadata)
            router.add("GET", f"{model}/ready", self._ready)
            router.add("GET", f"{model}/config", self._configuration)
            router.add("GET", f"{model}/stats", self._statistics)
            router.add("GET", f"{model}/plan", self._plan)

    async def _infer(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        with Call(self._service, name, version) as call:
            call.check_room()
            body = await read_body(request, call.reservation, self._service.config.server.max_request_size)
            envelope = await parse_envelope(body, request.headers.get(JSON_LENGTH), call.reservation)
            await call.bind(envelope.options)
            asked = await decode_tensors(envelope, call.interface, self._state.regions, call.reservation)
            ports = call.interface.signature.outputs
            outputs = await call.infer(asked.inputs, partial(encoded_size, asked, ports))
            classify = partial(best_classes, has_batch=call.has_batch, files=call.labels)
            parts, json_length = await encode_reply(asked, name, call.version.number, ports, outputs, classify)
            if json_length is None:
                return Response(parts)
            return Response(parts, {"Content-Type": "application/octet-stream", JSON_LENGTH: str(json_length)})

    async def _ready(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        self._router.find(name, version)
        return json_response({"name": name, "ready": True})

    async def _metadata(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        return json_response(model_views.metadata(self._catalog, name, *self._router.find(name, version)))

    async def _configuration(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        return json_response(model_views.configuration(name, *self._router.find(name, version)))

    async def _statistics(self, request: BaseRequest, name: str | None = None, version: str | None = None) -> Response:
        """The methods of a model are counted together."""
        models = self._catalog.all_versions()
        if name is not None:
            named, _ = self._router.find(name, version)
            models = [named] if version else [*self._catalog.versions(named.name).values()]
        views = [
            model_views.statistics(name or each.name, each.number, self._service.series_of(each)) for each in models
        ]
        return json_response({"model_stats": views})

    async def _plan(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        found, method = self._router.find(name, version)
        plan, steps = await self._service.scheduler.explain(found, method)
        view = plan.description.plan_view(method, steps, found.placement.shown, found.half_precision)
        return json_response({"name": found.name, "version": str(found.number), **view})
