"""The routes, and the one place where errors become statuses."""

import logging
import time

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from inferd import __version__
from inferd.api.inference import JSON_LENGTH, decode_request, encode_reply
from inferd.api.metrics import Metrics
from inferd.api.tensors import DATATYPES, parse_json
from inferd.errors import BadRequestError, NotFoundError, UnavailableError
from inferd.graph import InferdError, OperandError
from inferd.graph.model import Port
from inferd.repository import ModelRepository
from inferd.runtime.pool import WorkerPool
from inferd.runtime.served import ServedModel

_logger = logging.getLogger(__name__)

_STATUSES = {BadRequestError: 400, OperandError: 400, NotFoundError: 404, UnavailableError: 503}
_EXTENSIONS = ["binary_tensor_data", "sequence", "sequence(string_id)"]
_ENCODINGS = ("identity", "gzip", "deflate")
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def make_application(repository: ModelRepository, pool: WorkerPool, max_request_size: int) -> web.Application:
    routes = _Routes(repository, pool)
    application = web.Application(client_max_size=max_request_size, middlewares=[_errors_as_json])
    router = application.router
    for model in ("/v2/models/{name:[^/]+}", "/v2/models/{name:[^/]+}/versions/{version:[^/]+}"):
        router.add_post(f"{model}/infer", routes.infer)
        router.add_get(model, routes.model_metadata)
        router.add_get(f"{model}/ready", routes.model_ready)
        router.add_get(f"{model}/plan", routes.plan)
    router.add_get("/v2", routes.server_metadata)
    router.add_get("/v2/health/live", routes.live)
    router.add_get("/v2/health/ready", routes.ready)
    router.add_post("/v2/repository/index", routes.index)
    router.add_get("/metrics", routes.metrics)
    return application


def _json(value: object, status: int = 200) -> web.Response:
    # With no charset, which KServe's client would not recognise.
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _error(text: str, status: int) -> web.Response:
    return _json({"error": text.encode(errors="replace").decode()}, status)


def _status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        return _error(f"the body is over {request.client_max_size} bytes (server.max_request_size)", 413)
    except web.HTTPException as error:
        response = _error(f"{error.reason}: {request.method} {request.path}", error.status)
        response.headers.extend({"Allow": error.headers["Allow"]} if "Allow" in error.headers else {})
        return response
    except (web.RequestPayloadError, ConnectionError) as error:
        return _error(f"cannot read the body: {error}", 400)
    except InferdError as error:
        if (status := _status_of(error)) == 500:
            _logger.error("%s: %s", request.path, error)
        return _error(str(error), status)
    except Exception as error:
        _logger.exception("%s failed", request.path)
        return _error(f"internal error: {error!r}", 500)


async def _body(request: web.Request) -> bytes:
    if (encoding := request.headers.get("Content-Encoding", "identity")).lower() not in _ENCODINGS:
        raise BadRequestError(f"Content-Encoding: expected one of {', '.join(_ENCODINGS)}, got {encoding!r:.40}")
    return await request.read()


def _describe(port: Port) -> dict[str, object]:
    return {"name": port.name, "datatype": DATATYPES.encode(port.dtype), "shape": port.published_shape}


class _Routes:
    def __init__(self, repository: ModelRepository, pool: WorkerPool) -> None:
        self._repository, self._pool = repository, pool
        self._metrics = Metrics(repository, pool)
        repository.on_retired = self._metrics.forget

    def _find(self, request: web.Request) -> tuple[ServedModel, str]:
        return self._repository.find(request.match_info["name"], request.match_info.get("version"))

    async def server_metadata(self, request: web.Request) -> web.Response:
        return _json({"name": "inferd", "version": __version__, "extensions": _EXTENSIONS})

    async def live(self, request: web.Request) -> web.Response:
        return _json({"live": True})

    async def ready(self, request: web.Request) -> web.Response:
        if self._repository.is_ready:
            return _json({"ready": True})
        return _json({"ready": False, "error": "models are still loading"}, 503)

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": _PROMETHEUS_TEXT})

    async def index(self, request: web.Request) -> web.Response:
        body = parse_json((await _body(request)).strip() or b"{}")
        if not isinstance(body, dict) or not isinstance(only_ready := body.get("ready", False), bool):
            raise BadRequestError('expected an empty body, {} or {"ready": true}')
        return _json([entry for entry in self._repository.index() if entry.state == "READY" or not only_ready])

    async def model_ready(self, request: web.Request) -> web.Response:
        self._find(request)
        return _json({"name": request.match_info["name"], "ready": True})

    async def model_metadata(self, request: web.Request) -> web.Response:
        model, method = self._find(request)
        signature = model.description.methods[method]
        return _json(
            {
                "name": request.match_info["name"],
                "versions": [str(model.version)],
                "platform": model.description.platform,
                "inputs": [_describe(port) for port in signature.inputs],
                "outputs": [_describe(port) for port in signature.outputs],
            }
        )

    async def plan(self, request: web.Request) -> web.Response:
        model, method = self._find(request)
        steps = await self._pool.explain(model, method)
        return _json({"name": model.name, "version": str(model.version), **model.description.plan_view(method, steps)})

    async def infer(self, request: web.Request) -> web.Response:
        content = await _body(request)
        start = time.perf_counter()
        # From here until the request is queued nothing may yield, or the model could be unloaded in between.
        model, method = self._find(request)
        signature = model.description.methods[method]
        try:
            decoded = decode_request(content, request.headers.get(JSON_LENGTH), signature)
            inference = await self._pool.infer(model, method, decoded.inputs, decoded.sequence)
            name = request.match_info["name"]
            body, json_length = encode_reply(decoded, name, model.version, signature.outputs, inference.outputs)
        except Exception as error:
            self._metrics.count(model, _status_of(error))
            raise
        self._metrics.count(model, 200)
        self._metrics.observe(model, inference, time.perf_counter() - start)
        if json_length is None:
            return web.Response(body=body, content_type="application/json")
        return web.Response(body=body, content_type="application/octet-stream", headers={JSON_LENGTH: str(json_length)})
