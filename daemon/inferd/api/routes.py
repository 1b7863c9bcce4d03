"""The routes."""

from contextlib import suppress

from inferd import __version__
from inferd.api.body import Body
from inferd.api.call import Call
from inferd.api.failures import reported, status_of
from inferd.api.inference import JSON_LENGTH, decode_request, encode_reply
from inferd.api.intake import Hold
from inferd.api.json_text import parse_json
from inferd.api.metrics import Metrics
from inferd.api.service import Service
from inferd.api.tensors import DATATYPES
from inferd.errors import BadRequestError, HttpError, WithdrawnError
from inferd.graph.model import Port
from inferd.http.connection import Handler
from inferd.http.request import Request
from inferd.http.response import Response, error_response, json_response
from inferd.http.router import Router

_EXTENSIONS = ["binary_tensor_data", "schedule_policy", "sequence", "sequence(string_id)"]
_PROMETHEUS_TEXT = b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
_BINARY = b"Content-Type: application/octet-stream\r\n" + JSON_LENGTH.encode() + b": %d\r\n"


def make_handler(service: Service) -> Handler:
    routes, router = _Routes(service), Router()
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        router.add("POST", f"{model}/infer", routes.infer)
        router.add("GET", model, routes.model_metadata)
        router.add("GET", f"{model}/ready", routes.model_ready)
        router.add("GET", f"{model}/plan", routes.plan)
    router.add("GET", "/v2", routes.server_metadata)
    router.add("GET", "/v2/health/live", routes.live)
    router.add("GET", "/v2/health/ready", routes.ready)
    router.add("POST", "/v2/repository/index", routes.index)
    router.add("GET", "/metrics", routes.metrics)

    async def handle(request: Request) -> Response:
        try:
            route, arguments = router.find(request.head.method, request.head.path)
            return await route(request, **arguments)
        except Exception as error:
            headers = error.headers if isinstance(error, HttpError) else b""
            return error_response(status_of(error), reported(error, request.head.path), headers)

    return handle


def _describe(port: Port) -> dict[str, object]:
    return {"name": port.name, "datatype": DATATYPES.encode(port.dtype), "shape": port.published_shape}


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service, self._catalog, self._dispatcher = service, service.catalog, service.dispatcher
        self._metrics = Metrics(service)

    async def server_metadata(self, request: Request) -> Response:
        return json_response({"name": "inferd", "version": __version__, "extensions": _EXTENSIONS})

    async def live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        if self._service.repository.is_ready and not self._service.is_draining:
            return json_response({"ready": True})
        why = "the daemon is stopping" if self._service.is_draining else "models are still loading"
        return json_response({"ready": False, "error": why}, 503)

    async def metrics(self, request: Request) -> Response:
        return Response([await self._metrics.render()], _PROMETHEUS_TEXT)

    async def index(self, request: Request) -> Response:
        chunks = await Hold(request, self._service.held, "", True).read(self._service.config.server.max_request_size)
        body = parse_json(b"".join(chunks).strip() or b"{}")
        if not isinstance(body, dict) or not isinstance(only_ready := body.get("ready", False), bool):
            raise BadRequestError('expected an empty body, {} or {"ready": true}')
        return json_response([entry for entry in self._catalog.index() if entry.state == "READY" or not only_ready])

    async def model_ready(self, request: Request, name: str, version: str | None = None) -> Response:
        self._catalog.find(name, version)
        return json_response({"name": name, "ready": True})

    async def model_metadata(self, request: Request, name: str, version: str | None = None) -> Response:
        model, method = self._catalog.find(name, version)
        signature = model.description.methods[method]
        return json_response(
            {
                "name": name,
                "versions": [str(version) for version in sorted(self._catalog.versions(model.name))],
                "platform": model.description.platform,
                "inputs": [_describe(port) for port in signature.inputs],
                "outputs": [_describe(port) for port in signature.outputs],
            }
        )

    async def plan(self, request: Request, name: str, version: str | None = None) -> Response:
        while True:
            model, method = self._catalog.find(name, version)
            with suppress(WithdrawnError):
                plan, verdict = model.preferred, model.offload.shown
                view = plan.description.plan_view(
                    method, await self._dispatcher.pool_of(plan).explain(plan, method), verdict
                )
                return json_response({"name": model.name, "version": str(model.version), **view})

    async def infer(self, request: Request, name: str, version: str | None = None) -> Response:
        json_length = request.head.headers.get("inference-header-content-length")
        with Call(self._service, request, name, version) as call:
            content, inference = await call.read(), None
            while not inference:
                asked = await decode_request(Body(content), json_length, call.signature)
                if asked.decoded_bytes:
                    call.hold.grow(asked.decoded_bytes)
                inference = await call.infer(asked.inputs, asked.wishes)
            parts, head = await encode_reply(asked, name, call.model.version, call.signature.outputs, inference.outputs)
            return call.reply(Response(parts) if head is None else Response(parts, _BINARY % head))
