"""The Open Inference Protocol's routes for one model."""

from contextlib import suppress

from aiohttp.web import BaseRequest

from inferd.errors import WithdrawnError
from inferd.protocols.http import model_views
from inferd.protocols.http.call import Call
from inferd.protocols.http.envelope import JSON_LENGTH, parse_envelope
from inferd.protocols.http.inference import decode_tensors
from inferd.protocols.http.intake import read_body
from inferd.protocols.http.replies import encode_reply
from inferd.protocols.http.response import Response, json_response
from inferd.protocols.http.router import Router
from inferd.protocols.http.state import HttpState
from inferd.server.service import Service


class ModelRoutes:
    """Inference, and what can be asked about a model. They keep no state of their own."""

    def __init__(self, service: Service, state: HttpState) -> None:
        self._state = state
        self._service = service
        self._catalog = service.catalog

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
            envelope = await parse_envelope(body, request.headers.get(JSON_LENGTH))
            call.bind(envelope.options)
            inference = None
            while not inference:
                asked = await decode_tensors(envelope, call.interface, self._state.regions)
                if asked.decoded_bytes:
                    call.reservation.grow(asked.decoded_bytes)
                inference = await call.infer(asked.inputs)
            ports = call.interface.signature.outputs
            outputs = call.interface.outputs_for_client(inference.outputs)
            parts, json_length = await encode_reply(asked, name, call.model.version, ports, outputs, call.classify)
            if json_length is None:
                return Response(parts)
            return Response(parts, {"Content-Type": "application/octet-stream", JSON_LENGTH: str(json_length)})

    async def _ready(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        self._catalog.find(name, version)
        return json_response({"name": name, "ready": True})

    async def _metadata(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        return json_response(model_views.metadata(self._catalog, name, *self._catalog.find(name, version)))

    async def _configuration(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        return json_response(model_views.configuration(name, *self._catalog.find(name, version)))

    async def _statistics(self, request: BaseRequest, name: str | None = None, version: str | None = None) -> Response:
        """The methods of a model are counted together."""
        models = self._catalog.models()
        if name is not None:
            named, _ = self._catalog.find(name, version)
            models = [named] if version else [*self._catalog.versions(named.name).values()]
        views = [
            model_views.statistics(name or each.name, each.version, self._service.series_of(each)) for each in models
        ]
        return json_response({"model_stats": views})

    async def _plan(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        while True:
            model, method = self._catalog.find(name, version)
            with suppress(WithdrawnError):
                plan = model.preferred
                verdict = model.offload.shown
                steps = await self._service.dispatcher.pool_of(plan).explain(plan, method)
                view = plan.description.plan_view(method, steps, verdict)
                return json_response({"name": model.name, "version": str(model.version), **view})
