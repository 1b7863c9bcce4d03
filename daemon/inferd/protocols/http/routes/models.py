"""The Open Inference Protocol's routes for one model."""

from contextlib import suppress

from inferd.errors import WithdrawnError
from inferd.http.request import Request
from inferd.http.response import Response, json_response
from inferd.http.router import Router
from inferd.protocols.http import model_views
from inferd.protocols.http.body import Body
from inferd.protocols.http.call import Call
from inferd.protocols.http.inference import JSON_LENGTH, decode_request
from inferd.protocols.http.replies import encode_reply
from inferd.protocols.http.state import HttpState
from inferd.server.service import Service

_BINARY = b"Content-Type: application/octet-stream\r\n" + JSON_LENGTH.encode() + b": %d\r\n"


class ModelRoutes:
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

    async def _infer(self, request: Request, name: str, version: str | None = None) -> Response:
        json_length = request.head.headers.get("inference-header-content-length")
        with Call(self._service, request, name, version) as call:
            content = await call.read()
            inference = None
            while not inference:
                asked = await decode_request(Body(content), json_length, call.interface, self._state.regions)
                if asked.decoded_bytes:
                    call.hold.grow(asked.decoded_bytes)
                inference = await call.infer(asked.inputs, asked.wishes)
            ports = call.interface.signature.outputs
            outputs = call.interface.outputs_for_client(inference.outputs)
            parts, head = await encode_reply(asked, name, call.model.version, ports, outputs, call.classify)
            return call.reply(Response(parts) if head is None else Response(parts, _BINARY % head))

    async def _ready(self, request: Request, name: str, version: str | None = None) -> Response:
        self._catalog.find(name, version)
        return json_response({"name": name, "ready": True})

    async def _metadata(self, request: Request, name: str, version: str | None = None) -> Response:
        return json_response(model_views.metadata(self._catalog, name, *self._catalog.find(name, version)))

    async def _configuration(self, request: Request, name: str, version: str | None = None) -> Response:
        return json_response(model_views.configuration(name, *self._catalog.find(name, version)))

    async def _statistics(self, request: Request, name: str | None = None, version: str | None = None) -> Response:
        """The methods of a model are counted together."""
        models = self._catalog.models()
        if name is not None:
            named, _ = self._catalog.find(name, version)
            models = [named] if version else [*self._catalog.versions(named.name).values()]
        views = [
            model_views.statistics(name or each.name, each.version, self._service.series_of(each)) for each in models
        ]
        return json_response({"model_stats": views})

    async def _plan(self, request: Request, name: str, version: str | None = None) -> Response:
        while True:
            model, method = self._catalog.find(name, version)
            with suppress(WithdrawnError):
                plan = model.preferred
                verdict = model.offload.shown
                steps = await self._service.dispatcher.pool_of(plan).explain(plan, method)
                view = plan.description.plan_view(method, steps, verdict)
                return json_response({"name": model.name, "version": str(model.version), **view})
